"""`retort chat`."""

from retort.commands.generate import Act, Emotion, Persona, RunOrExport, SystemName, TaskName, Topic
from retort.commands.train import RunCodeDir, Settings
from retort.environment import importing_libraries


def chat(
    run: RunOrExport,
    settings: Settings = None,
    system: SystemName = None,
    task: TaskName = None,
    topic: Topic = None,
    act: Act = None,
    emotion: Emotion = None,
    persona: Persona = None,
    config_dir: RunCodeDir = None,
) -> None:
    """Chat with a trained model in the terminal.

    In the chat, /why shows where the last reply came from, and /help lists the other commands.

    Example: retort chat runs/chats decode=sample
    """
    with importing_libraries():
        from rich.console import Console

        from retort.commands.chat_loop import Conversation
        from retort.trained import TrainedRun

    labels = {"topic": topic, "act": act, "emotion": emotion, "persona": persona}
    trained = TrainedRun(run, *settings or [], system=system, config_dir=config_dir)
    Conversation(trained, task, labels, Console()).run()
