"""The commands as users start them, each in fresh processes."""

import os
import signal
import sys

import psutil
import pytest
import torch

from rlhf.cli import main
from tests.support import tiny
from tests.support.kills import logged_steps, wait_for
from tests.support.launching import BIN, ENVIRONMENT, ROOT, finish, start
from tests.support.ranks import free_port, on_ranks, train

pytestmark = pytest.mark.slow

LOAD_WITHOUT_DEEPSPEED = """
import sys
sys.modules["deepspeed"] = sys.modules["rlhf"] = None
import torch, transformers
for folder in sys.argv[1:]:
    kind = "SequenceClassification" if "reward" in folder or "critic" in folder else "CausalLM"
    load = getattr(transformers, "AutoModelFor" + kind).from_pretrained
    model, report = load(folder, output_loading_info=True)
    inputs = transformers.AutoTokenizer.from_pretrained(folder)("w1 w2", return_tensors="pt")
    assert not any(report.values()) and model(**inputs).logits.isfinite().all(), folder
"""


def launcher(name):
    if name == "deepspeed" and torch.cuda.device_count() == 1:
        pytest.skip("the deepspeed launcher can't start two ranks on one GPU")
    ranks = ["--num_gpus", 2] if name == "deepspeed" else ["--nproc-per-node", 2]
    return [BIN / name, *ranks, "--master_addr", "127.0.0.1", "--master_port", free_port()]


@pytest.mark.parametrize(("name", "precision"), [("deepspeed", "bf16"), ("torchrun", "fp16")])
def test_the_chain_on_two_zero3_ranks(world, tmp_path, name, precision):
    files = ["--model", world.model(), "--out", ".", "--sft", world.data["sft"]]
    files += ["--pairs", world.data["reward"], "--pairs-eval", world.data["reward"]]
    files += ["--prompts", world.data["ppo"]]
    settings = [*tiny.ALL_SHARDED, f"precision={precision}", "optimizer.lr=3e-3", "train.steps=3"]
    settings += ["reward:train.steps=10", "ppo:rollout.max_new_tokens=5", "ppo:ppo.minibatches=2"]
    output = finish(
        start(*launcher(name), ROOT / "examples/pipeline.py", *files, *settings, cwd=tmp_path)
    )
    assert output.count("The critic starts from the reward model.") == 1
    assert "FutureWarning" not in output and "Rank 0]" not in output
    last = {stage: tiny.metrics_of(tmp_path / stage)[-1] for stage in ("sft", "reward", "ppo")}
    assert all(line["precision/skipped_steps"] == 0 for line in last.values())
    assert last["reward"]["eval/accuracy"] > 0.9 and last["ppo"]["grad_norm"] > 0
    exports = ["sft/hf", "reward/hf", "ppo/hf", "ppo/hf_critic"]
    finish(start(sys.executable, "-c", LOAD_WITHOUT_DEEPSPEED, *exports, cwd=tmp_path))


def test_a_single_process_listens_on_loopback_only(world, tmp_path):
    settings = world.settings("sft", tmp_path, "train.steps=99999")
    process = start(sys.executable, "-m", "rlhf.train", "sft", *settings, GLOO_SOCKET_IFNAME="")
    wait_for(lambda: logged_steps(tmp_path) or process.poll() is not None)
    sockets = psutil.Process(process.pid).net_connections()
    process.send_signal(signal.SIGINT)
    output = finish(process, code=130)
    assert {socket.laddr.ip for socket in sockets} <= {"127.0.0.1", "::1"}
    assert "ETA" in output and "Traceback" not in output and "DeepSpeed" not in output


LISTENING = """
import os, psutil
processes = [psutil.Process(), psutil.Process().parent()]
print("ports", [x.laddr for p in processes for x in p.net_connections() if x.status == "LISTEN"])
print("rank 0 opens the store:", os.environ["TORCHELASTIC_USE_AGENT_STORE"] == "False")
"""


def test_torchrun_itself_opens_no_port_on_one_node(tmp_path):
    (tmp_path / "rlhf").mkdir()  # found first, in the working directory
    (tmp_path / "rlhf/__init__.py").touch()
    (tmp_path / "rlhf/train.py").write_text(LISTENING)
    output = finish(start(ROOT / "launch/torchrun.sh", cwd=tmp_path, GPUS="1"))
    assert "ports []" in output and "rank 0 opens the store: True" in output


def test_ranks_save_and_go_when_the_launch_script_is_killed(world, tmp_path):
    launcher("deepspeed")
    settings = world.settings("sft", tmp_path, "train.steps=99999")
    process = start(ROOT / "launch/deepspeed.sh", "sft", *settings, GPUS="2", PORT=str(free_port()))
    wait_for(lambda: logged_steps(tmp_path) or process.poll() is not None)
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    _, alive = psutil.wait_procs(descendants, timeout=60)
    survivors = [p for p in alive if p.status() != psutil.STATUS_ZOMBIE]
    for survivor in survivors:
        survivor.kill()
    assert len(descendants) >= 3 and not survivors
    assert (tmp_path / f"checkpoints/step-{logged_steps(tmp_path)}/manifest.json").exists()


def test_an_error_under_a_launcher_is_shown_once(world, tmp_path):
    process = start(*launcher("deepspeed"), "--module", "rlhf.train", "sft", "train.stepz=3")
    output = finish(process, code=1)
    assert output.count("Unknown setting train.stepz") == 1 and "Traceback" not in output


def train_as_the_only_rank_of_a_node(settings):
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", CUDA_VISIBLE_DEVICES="")
    train("ppo", settings)


def test_two_nodes_save_resume_and_export(world, tmp_path):
    settings = world.settings(
        "ppo", tmp_path, *tiny.ALL_SHARDED, "checkpoint.every=2", "resume=auto"
    )
    on_ranks(2, train_as_the_only_rank_of_a_node, settings)
    shared = {"NODES": "2", "GPUS": "1", "HEAD": "127.0.0.1", "PORT": str(free_port())}
    shared["CUDA_VISIBLE_DEVICES"] = ""  # both nodes would take the same GPU
    command = [ROOT / "launch/torchrun.sh", "ppo", *settings, "train.steps=4"]
    nodes = [start(*command, NODE=x, **shared) for x in "01"]
    assert "Resuming from" in "".join(map(finish, nodes))
    assert [line["step"] for line in tiny.metrics_of(tmp_path)] == [1, 2, 3, 4]
    assert tiny.weights_of(tmp_path / "hf").keys() == tiny.weights_of(world.model()).keys()


@pytest.mark.parametrize(
    ("more", "code", "requeued"),
    [
        (["train.max_minutes=1e-6"], 0, True),
        (["train.stepz=1"], 1, False),
        (["--multirun", "seed=0,1"], 0, False),
    ],
)
def test_the_slurm_script_requeues_only_a_run_that_stopped_early(
    world, tmp_path, more, code, requeued
):
    """Slurm's own two commands are stood in for; the rest is real."""
    (tmp_path / "srun").write_text(
        '#!/bin/sh\nwhile [ "${1#--}" != "$1" ]; do shift; done\nexec "$@"\n'
    )
    (tmp_path / "scontrol").write_text(
        '#!/bin/sh\n[ "$1" = show ] && echo 127.0.0.1 || echo "asked to $*"\n'
    )
    for name in ("srun", "scontrol"):
        (tmp_path / name).chmod(0o755)
    slurm = {
        "SLURM_JOB_ID": "7",
        "SLURM_NNODES": "1",
        "SLURM_NODEID": "0",
        "SLURM_JOB_NODELIST": "n",
    }
    slurm |= {"GPUS": "1", "PORT": str(free_port()), "PATH": f"{tmp_path}:{ENVIRONMENT['PATH']}"}
    settings = [x for x in world.settings("sft", "", *more) if not x.startswith("output_dir")]
    output = finish(
        start("bash", ROOT / "launch/slurm.sbatch", tmp_path / "run", "sft", *settings, **slurm),
        code,
    )
    assert ("asked to requeue 7" in output) == requeued


@pytest.mark.parametrize("sweep", [[], ["--multirun", "seed=0,1"]])
def test_the_marker_tells_an_unfinished_run_from_a_finished_one(world, tmp_path, sweep):
    marker = tmp_path / "marker"
    command = ["train", "sft", *world.settings("sft", tmp_path / "run", "resume=auto"), *sweep]
    command += ["--unfinished-marker", str(marker)]
    assert main(command) == 0 and not marker.exists()
    # The exports of the shorter run are still there.
    assert main([*command, "train.steps=50", "train.max_minutes=1e-6"]) == 0 and marker.exists()
