"""Check that Retort gives the same results on this GPU as on the CPU, and measure its speed.

Usage: `python benchmarks/gpu.py [--device D] [--quick]`. The check needs no network and no corpus. It runs in
parts, each of which passes, fails or is skipped. When you report a bug, attach the output file.
"""

import json
import os
import platform
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer
import yaml

from retort.environment import set_library_defaults
from retort_core.errors import UserError
from retort_core.files import write_json

_LAST_START_SECONDS = 7 * 60  # no part starts later, so that the check ends within eight minutes
_LIBRARIES = ("torch", "lightning", "transformers", "faiss-cpu", "faiss-gpu", "wandb")


def main(
    device: Annotated[str, typer.Option(help="The device to check, such as cuda, cuda:1 or cpu.")] = "cuda",
    quick: Annotated[bool, typer.Option("--quick", help="Use small models and fewer training runs.")] = False,
    as_json: Annotated[bool, typer.Option("--json")] = False,
    output: Annotated[Path, typer.Option(help="The results file, saved after each part.")] = Path(
        "runs/gpu-check.json"
    ),
) -> None:
    start = time.monotonic()
    set_library_defaults()
    os.environ |= {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    # Some containers set these variables, and `Seq2SeqTrainer` would then start DDP in this process.
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        os.environ.pop(name, None)
    import torch

    with redirect_stdout(sys.stderr):  # transformers prints while its Trainer is imported
        from device_check.agreement import Agreement, Skipped
        from device_check.pace import Pace
    from retort.messages import quiet_libraries
    from retort.pipeline.devices import require_working

    quiet_libraries()
    torch_device = torch.device(device)
    names = {package.name for package in metadata.distributions()}
    installed = {name: metadata.version(name) for name in _LIBRARIES if name in names}
    report: dict[str, Any] = {
        "system": platform.platform(),
        "libraries": installed,
        "quick": quick,
        "parts": {},
    }
    with TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        checks, pace = Agreement(torch_device, Path(scratch), quick), Pace(torch_device, Path(scratch), quick)
        parts: dict[str, Callable[[], Any]] = {
            "device": partial(require_working, torch_device),
            **checks.single_parts(),
            **checks.runs(),
            **pace.parts(),
        }
        for name, part in parts.items():
            part_start = time.monotonic()
            try:
                if report["parts"].get("device", {}).get("result") == "failed":
                    raise Skipped("the device does not work")
                if part_start - start > _LAST_START_SECONDS:
                    raise Skipped("the time limit was reached")
                outcome = {"result": "passed", **(part() or {})}
            except Skipped as reason:
                outcome = {"result": "skipped", "reason": str(reason)}
            except Exception as error:  # the remaining parts are still worth running
                reason_text = str(error) if isinstance(error, UserError) else traceback.format_exc(-3)
                outcome = {"result": "failed", "reason": reason_text}
            if name == "device" and outcome["result"] == "passed" and torch_device.type == "cuda":
                torch.cuda.set_device(torch_device.index or 0)
                outcome |= {"name": torch.cuda.get_device_name(), "count": torch.cuda.device_count()}
            report["parts"][name] = outcome | {"seconds": round(time.monotonic() - part_start, 1)}
            write_json(output, report)
            print(f"{name}: {outcome['result']}")
    print(json.dumps(report, indent=2) if as_json else yaml.safe_dump(report, sort_keys=False))
    raise typer.Exit(int(any(outcome["result"] == "failed" for outcome in report["parts"].values())))


if __name__ == "__main__":
    typer.run(main)
