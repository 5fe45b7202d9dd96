"""Short ways to play the policy's part."""

from rlhf.chat.calls.syntax import Call
from rlhf.environments.interface import Action, Task

PATIENCE = 60  # seconds after which a test fails rather than hangs


def task(prompt="Hi.", seed=7, sample=0, **columns):
    return Task(prompt, f"<user>{prompt}<assistant>", columns, seed, sample)


def start(spec, *args, **kwargs):
    """A session that has been reset, and its opening."""
    session = spec.open(task(*args, **kwargs))
    return session, session.reset().result(PATIENCE)


def say(session, text):
    return session.step(Action(text)).result(PATIENCE)


def calling(name, **arguments):
    return Action("", [Call(name, arguments)])


def call(session, name, **arguments):
    """The text that the model gets, and the number of errors."""
    reply = session.step(calling(name, **arguments)).result(PATIENCE)
    return reply.messages[0]["content"], reply.errors
