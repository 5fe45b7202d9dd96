"""Why an RL run isn't learning. The report and a running job's warnings both use these rules."""

from rlhf.reporting import length_rules, reward_rules, update_rules
from rlhf.reporting.history import History
from rlhf.reporting.runs import RunLog
from rlhf.reporting.signs import Finding, Signs

_STEPS_PER_GAP = 500  # a run of n times as many steps is diagnosed at every nth step


def diagnose(log: RunLog) -> "Diagnosis | None":
    """Of a run's folder. None unless it is an RL run that has taken a step."""
    # The folder doesn't say whether the model was taught to end its responses. If it was, the run
    # has warned of any that were cut off.
    is_base_model = all(warning.get("name") != "cut_off" for warning in log.warnings)
    run = History(log.settings, log.metrics, is_base_model)
    run.held_out = log.held_out
    return Diagnosis(run) if run.steps and log.settings else None


def is_due(run: History) -> bool:
    """Whether a running job should be diagnosed now, as it always is after its last step.

    A diagnosis reads all steps. The gaps grow with the run, so that its cost per step does not.
    """
    gap = max(run.steps // _STEPS_PER_GAP, 1)
    return run.steps > 0 and (run.steps % gap == 0 or run.progress >= 1)


class Diagnosis:
    """Of a run with at least one step. Make a new one when `run` has grown."""

    def __init__(self, run: History) -> None:
        self._signs = Signs(run)
        self.summary = self._signs.summary

    def findings(self) -> list[Finding]:
        """Causes come before their symptoms."""
        signs = self._signs
        if constant := list(reward_rules.constant_reward(signs)):
            return [*constant, *update_rules.precision(signs)]
        cut_off = list(length_rules.cut_off_responses(signs))
        starves = bool(cut_off) and length_rules.is_cut_off_unrewarded(signs)
        # Responses also degenerate under too high a rate, so that is weaker evidence of a hack.
        hacked = list(reward_rules.reward_hacking(signs, reward_rules.fallen_evaluations(signs)))
        repeats = list(reward_rules.reward_hacking(signs, reward_rules.grown_repetition(signs)))
        causes = [
            *hacked,
            *update_rules.rate_too_high(signs),
            *([] if hacked else repeats),
            *(cut_off if starves else []),
            *update_rules.entropy_collapse(signs),
            *reward_rules.too_little_signal(signs),
        ]
        return [
            *(causes or update_rules.policy_held_back(signs)),
            *update_rules.precision(signs),
            *update_rules.kl_faults(signs),
            *length_rules.length_explosion(signs),
            *([] if starves else cut_off),
            *update_rules.useless_critic(signs),
        ] or list(reward_rules.no_progress(signs))
