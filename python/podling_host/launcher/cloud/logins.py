"""Has gcloud authorise this machine on the hosts, and then reaches them with plain ssh.

`gcloud ... ssh --command` cannot carry a job: on a TPU it runs the command again, up to ten times,
whenever the connection breaks, and several at once race to store the key.
"""

import re
from collections.abc import Sequence

from podling_host.base.errors import CommandError
from podling_host.launcher import ssh
from podling_host.launcher.cloud.gcloud import ErrorKind, Gcloud, GcloudError
from podling_host.storage import gcs

_UNATTENDED = ("-oBatchMode=yes", "-oConnectTimeout=20")
_BOOT_SECONDS = 120


def _shell(line: str) -> tuple[str, ...]:
    """From a line of --dry-run, which quotes arguments with spaces only for Compute Engine."""
    parts = re.fullmatch(r".+? -T( .+) (\S+@\S+) -- true", line)
    if not parts:
        raise CommandError(
            f"gcloud should print an OpenSSH command for --dry-run, but printed {line!r}. "
            f"Install OpenSSH's client, and run `gcloud components update`."
        )
    options, target = parts.groups()
    arguments = []
    for flag, value in re.findall(r' "?(-[io]) "?(.*?)"?(?= "?-[io] |$)', options):
        # gcloud says "no" for a host that it has not seen, which would let a changed key pass too.
        checked = "StrictHostKeyChecking=accept-new"
        arguments += [flag, checked if value == "StrictHostKeyChecking=no" else value]
    return ssh.shell(target, *arguments)


def shells(gcloud: Gcloud, command: Sequence[str]) -> list[tuple[str, ...]]:
    """One for each host that this `gcloud compute ... ssh` reaches, in its order."""
    command = [*command, "--command=true"]
    # This makes a key if there is none, waits until the hosts accept it, and records theirs.
    for _ in gcloud.tries(_BOOT_SECONDS):
        try:
            gcloud.run([*command, *(f"--ssh-flag={flag}" for flag in _UNATTENDED)], seconds=600)
            break
        except GcloudError as error:
            if "Host key verification failed" in error.said:
                raise CommandError(
                    f"{error.summary}\nA host's key is not the one that it had before. If you "
                    f"know why, remove its line from ~/.ssh/google_compute_known_hosts."
                ) from None
            # gcloud has waited for the key already, but not for a host that is still booting.
            if "Permission denied (" in error.said:
                raise
            if error.kind not in (ErrorKind.SSH, ErrorKind.TRANSIENT):
                raise
            failure = error
    else:
        raise failure
    return [_shell(line) for line in gcloud.run([*command, "--dry-run"]).splitlines() if line]


def internal_shells(gcloud: Gcloud, direct: list[str], tunnel: list[str]) -> list[tuple[str, ...]]:
    """For hosts with no external address: from inside their network, or through IAP."""
    failures = []
    # Only a guess at which works: a VM may be in another network, and a laptop on a VPN.
    for command in (direct, tunnel) if gcs.on_google_vm() else (tunnel, direct):
        try:
            return shells(gcloud, command)
        except GcloudError as error:
            failures.append(error.summary)
    raise CommandError(
        "\n".join(failures)
        + "\nThe hosts have no external addresses. Start the job from inside their network, or let "
        "IAP reach them: that needs `gcloud components install alpha`, the role IAP-secured Tunnel "
        "User, and a firewall rule for port 22 from 35.235.240.0/20."
    )
