"""PPO from Python, with rewards of your own, on rows of {"question": ..., "answer": ...}.

python examples/math_reward.py data.train=gsm8k.jsonl data.eval_share=0.05 [more settings]
"""

import sys

import rlhf
from rlhf.rewards import numeric_match


def shows_its_work(responses: list[str]) -> list[float]:
    return [float("=" in response) for response in responses]


if __name__ == "__main__":
    settings = ["model.path=HuggingFaceTB/SmolLM2-135M-Instruct", "rollout.max_new_tokens=256"]
    config = rlhf.load_config("ppo", settings + sys.argv[1:])
    result = rlhf.PPOTrainer(config, reward=[numeric_match, (shows_its_work, 0.1)]).fit()
    print(f"Right in the last step: {result.metrics['reward/numeric_match']:.0%}")
