"""`retort chat`."""

from retort.commands.generate import Label, Persona, Run, SystemName, TaskName
from retort.commands.train import CodeDir, Settings
from retort.environment import importing_libraries


def chat(
    run: Run,
    settings: Settings = None,
    system: SystemName = None,
    task: TaskName = None,
    topic: Label = None,
    act: Label = None,
    emotion: Label = None,
    persona: Persona = None,
    config_dir: CodeDir = None,
) -> None:
    """Talk with a trained run in the terminal, and see where its replies come from."""
    with importing_libraries():
        from rich.console import Console

        from retort.commands.chat_loop import Conversation
        from retort.trained import TrainedRun

    labels = {"topic": topic, "act": act, "emotion": emotion, "persona": persona}
    trained = TrainedRun(run, *settings or [], system=system, config_dir=config_dir)
    Conversation(trained, task, labels, Console()).run()
