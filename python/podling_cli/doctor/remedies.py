"""What to do about an error, a crash or a hang of the process that started the runtime."""

import re
import signal

from podling_cli.doctor.findings import Finding
from podling_host.base.errors import REBUILD

_MOST_LINES = 8
_MOST_COLUMNS = 400
_REINSTALL = (
    "Install the plugin anew: pip uninstall its package, and pip install 'podling[tpu]' or "
    "'podling[cuda]'. Unset PJRT_LIBRARY_PATH, TPU_LIBRARY_PATH, XLA_FLAGS and LIBTPU_INIT_ARGS."
)
_REBUILD = f"See that `import torch` works, then build Podling again:\n  {REBUILD}"
_BY_MESSAGE = {
    r"WrongResult": (
        "Do not train on this setup. Unset XLA_FLAGS and LIBTPU_INIT_ARGS, and try another "
        "release of the plugin. If it stays, report it with the report of --full."
    ),
    r"CacheMiss": (
        "Training is right, but each run compiles again. See that TMPDIR has room, and try another "
        "release of the plugin."
    ),
    r"[Uu]nknown (command line )?flag|parse flags?|XLA_FLAGS|LIBTPU_INIT_ARGS": (
        "Take the flag out of XLA_FLAGS or LIBTPU_INIT_ARGS. Each release of a plugin has its own."
    ),
    r"already in use|resource busy|libtpu_lockfile": (
        "Another process has the device. Find it with sudo lsof -w /dev/accel* /dev/vfio/*, and "
        "stop it. If there is none, remove /tmp/libtpu_lockfile."
    ),
    r"/dev/\S+.*(Operation not permitted|Permission denied)": (
        "Another user's process has the device, or this user may not open it. Look with sudo lsof "
        "-w /dev/accel* /dev/vfio/*. In a container, run with --privileged."
    ),
    r"CUDA_ERROR|cuInit|cuDNN|cuBLAS|NCCL|libcu\w+\.so|ptxas|libdevice": (
        "See that nvidia-smi shows driver 580 or later, and run: pip install 'podling[cuda]'"
    ),
    r"RESOURCE_EXHAUSTED|[Oo]ut of memory": "Stop the other programs that use the device's memory.",
    r"cannot load the PJRT plugin|does not export GetPjrtApi|has API version": _REINSTALL,
}
_BY_SIGNAL = {
    signal.SIGILL: "The plugin needs instructions that this processor lacks. Use another build.",
    signal.SIGKILL: "The kernel may have run out of memory: see dmesg, and stop other programs.",
}


def _last_lines(text: str) -> str:
    lines = [line.rstrip()[:_MOST_COLUMNS] for line in text.splitlines() if line.strip()]
    return "\n".join(lines[-_MOST_LINES:])


def _known(text: str) -> str | None:
    return next((remedy for sign, remedy in _BY_MESSAGE.items() if re.search(sign, text)), None)


def _with_output(detail: str, output: str) -> str:
    return f"{detail} Its last output:\n{_last_lines(output)}" if output.strip() else detail


def split_remedy(message: str, otherwise: str) -> tuple[str, str]:
    """Podling's own errors say what is wrong in a first sentence, and then what to do."""
    problem, _, remedy = message.partition(". ")
    return (f"{problem}.", remedy) if remedy else (message, otherwise)


def _of_import(kind: str, message: str) -> tuple[str, str]:
    if "pip install" in message:
        return split_remedy(message, REBUILD)
    detail = f"`import podling` raises {kind}: {_last_lines(message)}"
    if missing := re.match(r"No module named '(?!podling)(\w+)", message):
        return detail, f"pip install {missing[1]}"
    return detail, _REBUILD


def raised(check: str, kind: str, message: str) -> Finding:
    if check == "installation":
        return Finding(check, "failed", *_of_import(kind, message))
    if "Traceback (most recent call last)" in message:  # a replica's: its error is what follows
        message = re.split(r"\n  .*\n(?=\S)", message)[-1]
    if remedy := _known(f"{kind}: {message}"):
        return Finding(check, "failed", _last_lines(message), remedy)
    if re.search(r"\b(PJRT|CPU|TPU|PODLING)_[A-Z_]+ is |pip install", message):  # Podling's own
        return Finding(check, "failed", *split_remedy(message, "Mend or unset that variable."))
    return Finding(check, "failed", _last_lines(message) or kind, _REINSTALL)


def ended(check: str, status: int, output: str) -> Finding:
    detail, remedy = f"The process exited with status {status}.", _REINSTALL
    if check == "installation":
        remedy = _REBUILD
    if status < 0:
        detail = f"The process crashed: {signal.strsignal(-status)} (signal {-status})."
        remedy = _BY_SIGNAL.get(-status, remedy)  # type: ignore[call-overload]
    return Finding(check, "failed", _with_output(detail, output), _known(output) or remedy)


def hung(check: str, seconds: int, output: str) -> Finding:
    remedy = "On a busy machine, raise --timeout. "
    if check == "installation":
        remedy += _REBUILD
    else:
        remedy += (
            "A TPU may be waiting for the other hosts of its slice: run the doctor on all with "
            f"podling run, and let them reach each other's ports. If it is neither:\n{_REINSTALL}"
        )
    detail = f"It did not finish in {seconds} s, and was stopped."
    return Finding(check, "failed", _with_output(detail, output), _known(output) or remedy)
