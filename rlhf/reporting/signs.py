"""What the rules of the diagnosis have in common: the signs that they read, and their result."""

import math
from dataclasses import dataclass

from rlhf.reporting.history import WINDOW, Change, History, mean

# In standard errors: a change above the first is real, and one below the second is not shown to be.
CLEAR, UNCLEAR = 3, 2
_RESPONSES = 200  # if none of so many is rewarded, under 1.5% would be (the rule of three)
PATIENCE = 20  # steps before a reward that stands still counts against a run
SOLVED = 0.9  # of the way from the lowest score to the highest
REPETITION = "response/repetition"


@dataclass(frozen=True)
class Finding:
    name: str
    cause: str
    evidence: str
    advice: str

    @property
    def message(self) -> str:
        return f"{self.cause} {self.evidence} {self.advice}"


class Signs:
    """How a run with at least one step stands. Make new ones when `run` has grown."""

    def __init__(self, run: History) -> None:
        self.run, self.reward = run, run.trend("reward/mean")
        self.lr, self.cut_off = run.setting("optimizer.lr"), 1 - run.recent("response/finished")
        self.spread = math.sqrt(mean(run["reward/std"] ** 2))
        self.level = run.level(run.recent("reward/mean"))
        self.held_out_error = self.spread * math.sqrt(2 / max(run.held_out, 1))  # of a change
        # A curriculum can hold the training reward down, while the held-out reward rises.
        held_out = [value for _, value in run.evaluations.get("eval/reward", [])] or [0]
        # To gain a third of a standard deviation takes a KL of 0.05. Rounding adds to the KL.
        self.has_no_kl = abs(run.recent("kl")) < 0.05 + 1e-4 * run.recent("response/length")
        # Every evaluation has the same random numbers, so only a change of policy changes it.
        is_unmoved = self.has_no_kl or (len(held_out) > 1 and held_out[-1] == held_out[0])
        self.has_risen = self.reward.z > (CLEAR if is_unmoved else UNCLEAR)
        self.is_improving = (
            self.has_risen
            or held_out[-1] - held_out[0] > UNCLEAR * self.held_out_error
            or self.level > SOLVED
        )
        is_over, steps = run.progress >= 1, run.steps - run.setting("rollout.partial")
        self.has_evidence = run.steps >= WINDOW and (
            is_over or (steps >= WINDOW and run.steps * run.batch >= _RESPONSES)
        )
        has_had_time = run.steps >= (2 * WINDOW if is_over else PATIENCE) and (
            run.progress >= 1 / 3 or run.steps >= 10 * PATIENCE
        )
        # PPO-Lagrangian may well give up reward, to lower the cost.
        self.trades_reward = "lagrange.threshold" in run.settings
        self.is_stalled = has_had_time and not self.is_improving

    @property
    def summary(self) -> str:
        """What the training reward did."""
        if self.run.steps < 2 * WINDOW:
            return "The run is too short to show a trend."
        if self.has_risen or self.reward.z < -CLEAR:
            return f"The reward {'rose' if self.has_risen else 'fell'} {self.reward}."
        return f"The reward shows no clear change: it went {self.reward}."

    def tighter_kl(self) -> str:
        advice = f"kl.coef={4 * self.run.setting('kl.coef') or 0.05:.2g}"
        return advice if self.run.setting("kl.budget") else f"{advice}, or end early with kl.budget"


def has_degenerated(repetition: Change) -> bool:
    """Long reasoning repeats itself from the start, so the share has to have grown too."""
    return repetition.after > max(0.5, repetition.before + 0.3)
