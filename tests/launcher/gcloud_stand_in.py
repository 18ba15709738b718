"""Plays `gcloud`, and the `ssh` that it names, on the JSON state in a folder.

    python gcloud_stand_in.py FOLDER gcloud|ssh ARGUMENT...

Commands and flags are those of gcloud's reference, and any other is refused. Resources have the
fields of the TPU v2 and Compute v1 APIs, and `--dry-run` prints what gcloud's source does. Nothing
opens a connection: a host is a HOME in the folder.
"""

import json
import os
import sys
import time

sys.path.insert(0, os.path.dirname(os.path.dirname(__file__)))
from launcher import google_stand_in as google
from launcher.google_stand_in import RefusalError, opened

WIDE = {"project", "format", "quiet"}
SSH = {"zone", "command", "dry-run", "ssh-flag", "strict-host-key-checking", "internal-ip"}
HOST = {"labels", "scopes", "metadata-from-file"}
NODE = HOST | {"zone", "accelerator-type", "spot", "internal-ips"}
QUEUED = NODE | {"runtime-version", "node-id", "valid-until-duration"}
INSTANCE = HOST | {
    *("machine-type", "image-family", "image-project", "boot-disk-size", "maintenance-policy"),
    *("threads-per-core", "no-address", "provisioning-model", "reservation"),
    *("reservation-affinity", "instance-termination-action", "max-run-duration"),
}
GROUP = {"zone", "size", "template", "workload-policy", "description"}
GROUP |= {"target-size-policy-mode", "default-action-on-vm-failure"}
# Each command's number of positional arguments, its flags, and what answers it.
REFERENCE = {
    "config list": (0, set(), lambda state, *_: state["config"]),
    "version": (0, set(), lambda state, *_: dict.fromkeys(state["components"], "1")),
    "compute tpus tpu-vm describe": (1, {"zone"}, google.describe_node),
    "compute tpus tpu-vm create": (1, NODE | {"version"}, google.create_node),
    "compute tpus tpu-vm delete": (1, {"zone"}, google.delete_node),
    "compute tpus tpu-vm ssh": (1, SSH | {"worker"}, None),
    "alpha compute tpus tpu-vm ssh": (1, SSH | {"worker", "tunnel-through-iap"}, None),
    "compute tpus queued-resources describe": (1, {"zone"}, google.describe_request),
    "compute tpus queued-resources create": (1, QUEUED, google.create_request),
    "alpha compute tpus queued-resources create": (
        *(1, QUEUED | {"provisioning-model", "max-run-duration"}),
        google.create_request,
    ),
    "compute tpus queued-resources delete": (1, {"zone", "force"}, google.delete_request),
    "compute instances describe": (1, {"zone"}, google.describe_instance),
    "compute instances create": (
        *(1, INSTANCE | {"zone", "request-valid-for-duration"}),
        google.create_instance,
    ),
    "compute instances delete": (1, {"zone"}, google.delete_instance),
    "compute instance-templates create": (1, INSTANCE, google.create_template),
    "compute instance-templates delete": (1, set(), google.delete_template),
    "compute resource-policies create workload-policy": (
        *(1, {"region", "type", "accelerator-topology"}),
        google.create_policy,
    ),
    "compute resource-policies delete": (1, {"region"}, google.delete_policy),
    "compute instance-groups managed describe": (1, {"zone", "region"}, google.describe_group),
    "compute instance-groups managed list-instances": (1, {"zone", "region"}, google.members),
    "compute instance-groups managed create": (1, GROUP, google.create_group),
    "compute instance-groups managed delete": (1, {"zone", "region"}, google.delete_group),
    "compute machine-types describe": (1, {"zone"}, google.describe_machine_type),
    "compute regions describe": (1, set(), google.describe_region),
    "compute networks subnets describe": (1, {"region"}, lambda state, *_: state["subnet"]),
    "compute routers list": (0, {"regions"}, lambda state, *_: state["routers"]),
    "compute operations list": (0, {"zones", "filter"}, google.list_operations),
    "compute ssh": (1, SSH | {"tunnel-through-iap"}, None),
}


def parse(words):
    command = next((it for it in REFERENCE if " ".join(words).startswith(f"{it} ")), None)
    if not command:
        sys.exit(f"ERROR: (gcloud) Invalid choice: {words}")
    names, flags = [], {}
    for word in words[len(command.split()) :]:
        flag, _, value = word.removeprefix("--").partition("=")
        if not word.startswith("-"):
            names.append(word)
        elif flag in REFERENCE[command][1] | WIDE:
            flags[flag] = f"{flags[flag]} {value}" if flag in flags else value
        else:
            sys.exit(f"ERROR: (gcloud) unrecognized arguments: {word}")
    if len(names) != REFERENCE[command][0] or "quiet" not in flags:
        sys.exit(f"ERROR: (gcloud) wrong arguments, or a prompt that nobody answers: {words}")
    return command, names[0] if names else None, flags


def ssh_commands(folder, state, command, name, flags):
    """A target is a host's alias, and its internal and external addresses."""
    if command == "compute ssh":
        instance = google.instance_of(state, name, flags)
        (interface,) = instance["networkInterfaces"]
        external = interface.get("accessConfigs", [{}])[0].get("natIP")
        targets = [(f"compute.{instance['id']}", interface["networkIP"], external)]
    else:
        node = google.node_of(state, name, flags)
        if node["state"] != "READY":
            raise RefusalError(f'This TPU has terminal state "{node["state"]}"')
        endpoints = node["networkEndpoints"][:: len(node.get("networkConfigs", "1"))]
        targets = [
            (f"tpu.{node['id']}-{i}-Ab3+/x", it["ipAddress"], it["accessConfig"].get("externalIp"))
            for i, it in enumerate(endpoints)
            if flags.get("worker", "0") in ("all", str(i))
        ]
    for alias, internal, external in targets:
        options = {
            "CheckHostIP": "no",
            "HashKnownHosts": "no",
            "HostKeyAlias": alias,
            "IdentitiesOnly": "yes",
            "StrictHostKeyChecking": "yes" if alias in state["known_hosts"] else "no",
            "UserKnownHostsFile": f"{folder}/.ssh/google_compute_known_hosts",
        }
        words = [f"{folder}/bin/ssh", "-T", "-i", f"{folder}/.ssh/google_compute_engine"]
        for option in options.items():
            words += ["-o", "=".join(option)]
        address = internal if "internal-ip" in flags else external or internal
        # Only `compute ssh` takes IAP unasked.
        is_hidden = command == "compute ssh" and not external and "internal-ip" not in flags
        if is_hidden or "tunnel-through-iap" in flags:
            tunnel = f"compute start-iap-tunnel '{name}' '%p' --listen-on-stdin"
            words += ["-o", f"ProxyCommand /usr/bin/python3 -S /sdk/lib/gcloud.py {tunnel}"]
            words += ["-o", "ProxyUseFdpass=no"]
            address = alias if command == "compute ssh" else address
        words += flags.get("ssh-flag", "").split()
        yield [*words, f"student@{address}", "--", *flags["command"].split(" ")]


def answer(folder, state, command, name, flags):
    """What the command prints as JSON, or the ssh commands that it stands for."""
    for failure in state["failures"]:
        if failure["command"] in command and failure["times"]:
            failure["times"] -= 1
            raise RefusalError(failure["message"])
    if command.startswith("alpha") and "alpha" not in state["components"]:
        raise RefusalError("You do not currently have this command group installed.")
    if "compute" in command and flags["project"] != state["project"]:
        raise RefusalError(f"PERMISSION_DENIED: Permission denied on '{flags['project']}'")
    if command.endswith("ssh"):
        state["key_stored"] |= "dry-run" not in flags
        return list(ssh_commands(folder, state, command, name, flags))
    return REFERENCE[command][2](state, name, flags)


def gcloud(folder, words):
    command, name, flags = parse(words)
    prefix = f"ERROR: (gcloud.{command.replace(' ', '.')})"
    with opened(folder) as state:
        state["calls"].append(words)
        state["metadata_checks"].append(os.environ.get("CLOUDSDK_CORE_CHECK_GCE_METADATA"))
        try:
            result = answer(folder, state, command, name, flags)
        except RefusalError as refusal:
            sys.exit(f"{prefix} {refusal}")
    google.boot_new_hosts(folder)
    if command.endswith("create") and state.get("slow_create"):
        time.sleep(600)
    elif command.endswith("ssh"):
        for arguments in result:
            if "dry-run" in flags:
                quote = '"{}"'.format if command == "compute ssh" else str
                print(*(quote(word) if " " in word else word for word in arguments))
            elif os.spawnv(os.P_WAIT, arguments[0], arguments):
                sys.exit(f"{prefix} [{arguments[0]}] exited with return code [255].")
    elif command.endswith(("describe", "list", "list-instances", "version")):
        print(json.dumps(result) if flags.get("format") == "json" else "some: YAML")


def running(state, has_tunnel):
    """The internal address behind each name by which ssh can reach a host."""
    hosts = [
        (it["ipAddress"], it["accessConfig"].get("externalIp"), None)
        for node in state["nodes"].values()
        if node["state"] == "READY" and node.get("health") != "UNHEALTHY_MAINTENANCE"
        for it in node["networkEndpoints"]
    ]
    for instance in state["instances"].values():
        if instance["status"] == "RUNNING":
            (interface,) = instance["networkInterfaces"]
            external = interface.get("accessConfigs", [{}])[0].get("natIP")
            hosts.append((interface["networkIP"], external, f"compute.{instance['id']}"))
    found = {}
    for internal, external, alias in hosts:
        if has_tunnel:
            names = [internal, alias] if state["iap_is_allowed"] else []
        else:
            names = [external, internal] if state["is_inside"] else [external]
        found |= dict.fromkeys(names, internal)
    return {name: it for name, it in found.items() if it not in state["unreachable"]}


def ssh(folder, words):
    def fail(message):
        print(message, file=sys.stderr)
        sys.exit(255)

    place = next(i for i, word in enumerate(words) if word.startswith("student@"))
    target, command = words[place].partition("@")[2], " ".join(words[place + 1 :])
    options = {}
    for word in words[:place]:  # as in OpenSSH, the first value counts
        options.setdefault(*word.removeprefix("-o").partition("=")[::2])
    with opened(folder) as state:
        if not (address := running(state, "ProxyUseFdpass" in options).get(target)):
            fail(f"ssh: connect to host {target} port 22: Connection refused")
        key, checking = state["host_keys"].get(address, "first"), options["StrictHostKeyChecking"]
        if checking != "yes":
            state["known_hosts"].setdefault(options["HostKeyAlias"], key)
        if checking != "no" and state["known_hosts"].get(options["HostKeyAlias"]) != key:
            fail("Host key verification failed.")
        if not state["key_stored"] or f"{folder}/.ssh/google_compute_engine" not in words:
            fail(f"{words[place]}: Permission denied (publickey).")
    home = os.path.join(folder, "hosts", address)
    os.makedirs(home, exist_ok=True)
    os.chdir(home)
    variables = {**state["host_variables"], "HOME": home}
    os.execve("/bin/sh", ["sh", "-c", command.removeprefix("-- ")], variables)


if __name__ == "__main__":
    {"gcloud": gcloud, "ssh": ssh}[sys.argv[2]](sys.argv[1], sys.argv[3:])
