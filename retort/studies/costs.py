"""What a finished run took."""

from retort.run.run import Run


def cost_of(run: Run, system: str) -> dict[str, float]:
    """In seconds and bytes. `training` and `replying` are the system's, whichever run first did the work."""
    seconds = {name: entry.get("seconds", 0) for name, entry in run.stages.items()}
    phases = run.record.get("training", {}).values()
    needed = run.rests_on(f"test {system}") - {"prepare", "fit"}
    training = sum(phase["seconds"] for phase in phases)
    return {
        "training": training,
        "epochs": sum(phase["epochs"] for phase in phases),
        "devices": max((phase["devices"] for phase in phases), default=1),
        "replying": sum(seconds.get(name, 0) for name in needed),
        "after_training": sum(seconds.values()) - seconds.get("fit", 0),
        "bytes": sum(path.stat().st_size for path in run.folder.path.rglob("*") if path.is_file()),
    }


def duration_text(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:,.1f} h"


def bytes_text(count: float) -> str:
    return f"{count / 1e6:.0f} MB" if count < 1e9 else f"{count / 1e9:,.1f} GB"
