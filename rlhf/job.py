"""What any command that runs models starts from: its settings, its ranks and its clean-up."""

import gc
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from rlhf.config.schema import Config
from rlhf.config.secrets import without_secrets
from rlhf.data.rules import TODAY
from rlhf.engine.ranks import join
from rlhf.models.loading.source import Source, find_model, set_verbosity
from rlhf.planning.numerics import NumericsChoices
from rlhf.planning.plan import plan_run
from rlhf.precision.dtypes import body_dtype
from rlhf.runtime import ModelSpec, Runtime
from rlhf.tracking.terminal import show_notes
from rlhf.user_code.loading import UserFiles


class Job:
    """Every method is collective. All that the job takes is given back when `cleanup` closes."""

    def __init__(self, config: Config, cleanup: ExitStack, keep_stdout_clear: bool = False) -> None:
        """With `keep_stdout_clear`, log messages go to stderr."""
        self.config, self.cleanup = without_secrets(config), cleanup
        self.user_files: UserFiles = {}
        self.rules = TODAY  # by which rewards get a row's columns
        self.image_tokens = 0  # the most in a row of the data that it has read
        self._saved: dict[str, Any] = {}  # the state in the checkpoint that is resumed, by part
        self.ranks = join(config.train.timeout)
        show_notes(self.ranks.is_main, keep_stdout_clear)
        cleanup.enter_context(self.ranks.relay.collecting())
        self.ranks.warn_of_unused_hardware()
        set_verbosity(config.deepspeed.verbose)

    def find_model(self, setting: str, path: str | None, commit: str | None = None) -> Source:
        """Read the config of the model at `path`. Messages say that `setting` named it.

        A hub model is read at `commit`. Without one, `model.revision` applies to `model.path`,
        but not to a teacher at the same path, which would then be the student itself.
        """
        assert path is not None
        model = self.config.model
        is_pinned = path == model.path and setting != "teacher.path"
        revision = commit or (model.revision if is_pinned else None)
        with self.ranks.together():
            return find_model(setting, path, model.trust_remote_code, revision)

    def make_runtime(self, models: Sequence[ModelSpec[Any]], longest_row: int) -> Runtime:
        """Plan the memory for all `models` at once, and return the runtime that loads them.

        `longest_row` counts a row's tokens with its response, or with both sides of a pair.
        """
        if self.ranks.device.type == "cuda":
            gc.collect()  # an earlier job's engines are in cycles, and still hold GPU memory
        dtype = body_dtype(self.config.precision, self.ranks.device)
        saved = self._saved.get("numerics")
        numerics = NumericsChoices(self.config.numerics, dtype, models, self.ranks, saved)
        saved = self._saved.get("plan")
        plan = plan_run(
            self.config, numerics.models, self.ranks, longest_row, saved, self.image_tokens
        )
        return Runtime(self.config, self.ranks, plan, numerics, self.cleanup)
