"""The job of `rlhf eval`, `generate` and `score`, which also takes what a run has left."""

import logging
import os
import tempfile
from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import torch

from rlhf.chat.tool_calls import Tools
from rlhf.checkpoint.card import tools_on_card
from rlhf.checkpoint.files import scratch_folder
from rlhf.checkpoint.manifest import is_checkpoint
from rlhf.config.completeness import had_environment
from rlhf.config.schema import Config, CostConfig, RewardConfig, RLConfig
from rlhf.errors import RLHFError
from rlhf.inputs import load_data
from rlhf.job import Job
from rlhf.models.loading.source import Source
from rlhf.models.normalizer import is_cost_model
from rlhf.rewards.terms import RewardTerm

log = logging.getLogger(__name__)


class InferenceJob(Job):
    def __init__(
        self,
        config: RLConfig,
        cleanup: ExitStack,
        split_by: Config | None,
        has_runs_rewards: bool,
        checks_tools: bool,
    ) -> None:
        """
        Args:
            split_by: The config of a run, if only the rows of its `data.eval_share` are to count.
            has_runs_rewards: Whether the rewards come from a run's config.
            checks_tools: Refuse a MODEL that was trained with tools, an environment or an agent.
        """
        super().__init__(config, cleanup, keep_stdout_clear=True)
        self._split_by, self._checks_tools = split_by, checks_tools
        self._has_runs_rewards = has_runs_rewards
        self._held_out: set[str] | None = None
        self._exports: dict[Path, str] = {}  # by checkpoint

    def find_model(self, setting: str, path: str | None, commit: str | None = None) -> Source:
        """`path` may also be a checkpoint."""
        assert path is not None
        folder = Path(path).expanduser()
        if all(self.ranks.gather(is_checkpoint(folder))):
            export = self._exports[folder] = self._exports.get(folder) or self._export(folder)
            try:
                source = replace(super().find_model(setting, export), path=path, export=export)
            except RLHFError as error:
                raise RLHFError(str(error).replace(export, path)) from None
        else:
            source = super().find_model(setting, path, commit)
        if setting == "MODEL" and self._checks_tools and not source.is_classifier:
            with self.ranks.together():
                _refuse_if_trained_with_tools(source)
        return source

    def held_out(self, source: Source, tools: Tools = None) -> set[str] | None:
        """The origins of the rows that count, or None if all do.

        Which rows a run held out depends on which it could use, so they are read as it read them.
        The model `source` stands in for the one that it started from, if that is gone.
        """
        run = self._split_by
        if run is None or self._held_out is not None:
            return self._held_out
        if isinstance(run, RewardConfig) and is_cost_model(source):  # their files look the same
            run = CostConfig(**vars(run))
        with suppress(RLHFError):
            if run.model.path:
                source = super().find_model("model.path", run.model.path, run.model.revision)
        with self.ranks.together():
            data = load_data(run, source, {}, tools=tools, has_environment=had_environment(run))
        assert data.eval is not None
        self._held_out = set(data.eval.origins)
        log.info("Only the %d rows that the run held out are used.", len(self._held_out))
        return self._held_out

    def terms_for(self, terms: list[RewardTerm], sources: Collection[str]) -> list[RewardTerm]:
        """A run's rewards may name sources that it only trained on. Those are left out."""
        if not self._has_runs_rewards:
            return terms
        kept = []
        for term in terms:
            present = [name for name in term.config.sources if name in sources]
            if present or not term.config.sources:
                kept.append(replace(term, config=replace(term.config, sources=present)))
        return kept or terms  # which `check_sources` then refuses

    def _export(self, checkpoint: Path) -> str:
        """Export it once on each node, into a folder that is deleted when the job ends."""
        from rlhf.checkpoint.export import ExportOptions
        from rlhf.checkpoint.offline import export_checkpoint

        own, config = None, self.config
        form = ExportOptions(
            torch.float32, config.export.shard_mb, trust_remote_code=config.model.trust_remote_code
        )
        note = "Reading %s through a temporary export in %s, which TMPDIR can change."
        log.info(note, checkpoint, tempfile.gettempdir())
        with self.ranks.together():
            if os.environ["LOCAL_RANK"] == "0":
                own = str(self.cleanup.enter_context(scratch_folder()) / "export")
                export_checkpoint(checkpoint, Path(own), form)
        exports = self.ranks.gather(own)
        with self.ranks.together():
            export = next((x for x in (own, *exports) if x and Path(x).is_dir()), None)
            if export is None:
                raise RLHFError("The ranks of a node need the same TMPDIR to read a checkpoint.")
        return export


def _refuse_if_trained_with_tools(source: Source) -> None:
    card = None
    with suppress(RLHFError):  # a model in the hub's cache may lack it, and still load
        card = source.file("README.md")
    if card and (settings := tools_on_card(card, Path(source.path).expanduser())):
        raise RLHFError(
            f"{source.path} was trained with tools, an environment or an agent, and here it has "
            f"none, so nothing would answer its calls. Add {' '.join(settings)}, and its run's "
            "--config for the other settings. To go without on purpose, add env.tools=null."
        )
