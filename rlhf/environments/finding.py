"""Find the tools and the environment of a job, and say what they need from its data."""

from typing import TYPE_CHECKING, Any

from rlhf.config.rl import EnvConfig
from rlhf.environments.spec import EnvironmentSpec

if TYPE_CHECKING:  # `rlhf data` has no job, and would import all that runs models
    from rlhf.job import Job


def find_environments(
    job: "Job", config: EnvConfig, tools: Any = None, factory: Any = None, agent: Any = None
) -> EnvironmentSpec | None:
    """None if there are none. The last three are what a program passed. Collective."""
    if not (config.is_interactive or tools) and factory is None and agent is None:
        return None
    with job.ranks.together():
        spec = EnvironmentSpec(config, tools, factory, job.user_files, job.rules, agent)
    job.cleanup.callback(spec.close)
    return spec


def data_options(spec: EnvironmentSpec | None) -> dict[str, Any]:
    """Keyword arguments for `load_data`."""
    return {"tools": spec.definitions, "has_environment": spec.has_environment} if spec else {}
