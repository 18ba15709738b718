"""Plays `gcloud`, and the `ssh` that it names, on the JSON state in a folder.

    python gcloud_stand_in.py FOLDER gcloud|ssh ARGUMENT...

Commands and flags are those of gcloud's reference, and any other is refused. Resources have the
fields of the TPU v2 and Compute v1 APIs, and `--dry-run` prints what gcloud's source does. Nothing
opens a connection: a host is a HOME in the folder.
"""

import contextlib
import fcntl
import json
import os
import re
import subprocess
import sys
import time

WIDE = {"project", "format", "quiet"}
SSH = {"zone", "command", "dry-run", "ssh-flag", "strict-host-key-checking", "internal-ip"}
# Each command's number of positional arguments, and its flags.
REFERENCE = {
    "config list": (0, set()),
    "compute tpus tpu-vm describe": (1, {"zone"}),
    "compute tpus tpu-vm create": (1, {"zone", "version", "accelerator-type", "labels", "spot"}),
    "compute tpus tpu-vm delete": (1, {"zone"}),
    "compute tpus tpu-vm ssh": (1, SSH | {"worker"}),
    "compute instances describe": (1, {"zone"}),
    "compute instance-groups managed list-instances": (1, {"zone", "region"}),
    "compute ssh": (1, SSH),
}
HOSTS = {"v2-8": 1, "v3-32": 4, "v4-16": 2, "v5litepod-8": 1, "v5litepod-16": 4, "v6e-8": 1}
VERSIONS = {"tpu-ubuntu2204-base", "v2-alpha-tpuv5-lite", "v2-alpha-tpuv5", "v2-alpha-tpuv6e"}
COMPUTE = "https://www.googleapis.com/compute/v1"


class RefusalError(Exception):
    pass


@contextlib.contextmanager
def opened(folder):
    with open(os.path.join(folder, "state.json"), "r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        state = json.load(file)
        try:
            yield state
        finally:
            file.seek(0)
            file.truncate()
            json.dump(state, file)


def new_machine(state):
    """Its id, internal address and external address, which are both on loopback."""
    state["serial"] += 1
    return str(7000 + state["serial"]), f"127.0.0.{state['serial']}", f"127.9.0.{state['serial']}"


def add_node(state, name, kind, /, **fields):
    machines = [new_machine(state) for _ in range(HOSTS[kind])]
    state["nodes"][name] = {
        "name": f"projects/{state['project']}/locations/{state['zone']}/nodes/{name}",
        "id": machines[0][0],
        "acceleratorType": kind,
        "runtimeVersion": "tpu-ubuntu2204-base",
        "state": "READY",
        "schedulingConfig": {},
        "networkEndpoints": [
            {"ipAddress": internal, "port": 8470, "accessConfig": {"externalIp": external}}
            for _, internal, external in machines
        ],
        **fields,
    }


def add_instance(state, name, public=True, **fields):
    number, internal, external = new_machine(state)
    access = {"accessConfigs": [{"natIP": external}]} if public else {}
    state["instances"][name] = {
        "name": name,
        "id": number,
        "zone": f"{COMPUTE}/projects/{state['project']}/zones/{state['zone']}",
        "status": "RUNNING",
        "metadata": {"kind": "compute#metadata"},
        "networkInterfaces": [{"networkIP": internal, **access}],
        **fields,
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


def node_of(state, name, flags):
    if name not in state["nodes"] or flags["zone"] != state["zone"]:
        path = f"projects/{state['project']}/locations/{flags['zone']}/nodes/{name}"
        raise RefusalError(f"NOT_FOUND: Resource '{path}' was not found")
    return state["nodes"][name]


def not_found(state, path):
    path = f"projects/{state['project']}/{path}"
    return RefusalError(f"Could not fetch resource:\n - The resource '{path}' was not found")


def instance_of(state, name, flags):
    if name not in state["instances"] or flags["zone"] != state["zone"]:
        raise not_found(state, f"zones/{flags['zone']}/instances/{name}")
    return state["instances"][name]


def members(state, name, flags):
    place = f"zones/{flags['zone']}" if "zone" in flags else f"regions/{flags['region']}"
    if state["groups"].get(name, {}).get("place") != place:
        raise not_found(state, f"{place}/instanceGroupManagers/{name}")
    prefix = f"{COMPUTE}/projects/{state['project']}/zones/{state['zone']}/instances"
    return [
        {"instance": f"{prefix}/{member}", "currentAction": "CREATING"}
        if member not in state["instances"]
        else {
            "instance": f"{prefix}/{member}",
            "currentAction": "NONE",
            "instanceStatus": state["instances"][member]["status"],
        }
        for member in state["groups"][name]["members"]
    ]


def create(state, name, flags):
    labels = dict(pair.split("=") for pair in flags.get("labels", "").split(",") if pair)
    valid = all(re.fullmatch(r"[a-z0-9_-]{1,63}", it) for pair in labels.items() for it in pair)
    if not valid or flags["accelerator-type"] not in HOSTS or flags["version"] not in VERSIONS:
        raise RefusalError("INVALID_ARGUMENT: Cloud TPU received a bad request.")
    if state.pop("name_gets_taken", False):
        add_node(state, name, "v2-8")
    if name in state["nodes"]:
        raise RefusalError(f"ALREADY_EXISTS: Resource '{name}' already exists")
    add_node(
        *(state, name, flags["accelerator-type"]),
        labels=labels,
        runtimeVersion=flags["version"],
        schedulingConfig={"spot": True} if "spot" in flags else {},
        state="CREATING" if state.get("slow_create") else "READY",
    )


def ssh_commands(folder, state, command, name, flags):
    if command == "compute ssh":
        instance = instance_of(state, name, flags)
        access = instance["networkInterfaces"][0].get("accessConfigs")
        targets = {f"compute.{instance['id']}": access and access[0]["natIP"]}
    else:
        node = node_of(state, name, flags)
        if node["state"] != "READY":
            raise RefusalError(f'This TPU has terminal state "{node["state"]}"')
        endpoints = node["networkEndpoints"][:: len(node.get("networkConfigs", "1"))]
        targets = {
            f"tpu.{node['id']}-{worker}-Ab3+/x": endpoint["accessConfig"]["externalIp"]
            for worker, endpoint in enumerate(endpoints)
            if flags.get("worker", "0") in ("all", str(worker))
        }
    for alias, address in targets.items():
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
        if not address:
            tunnel = f"compute start-iap-tunnel '{name}' '%p' --listen-on-stdin"
            words += ["-o", f"ProxyCommand /usr/bin/python3 -S /sdk/lib/gcloud.py {tunnel}"]
            words += ["-o", "ProxyUseFdpass=no"]
        words += flags.get("ssh-flag", "").split()
        yield [*words, f"student@{address or alias}", "--", *flags["command"].split(" ")]


def answer(folder, state, command, name, flags):
    """What the command prints as JSON, or the ssh commands that it stands for."""
    for failure in state["failures"]:
        if failure["command"] in command and failure["times"]:
            failure["times"] -= 1
            raise RefusalError(failure["message"])
    if command == "config list":
        return state["config"]
    if flags["project"] != state["project"]:
        raise RefusalError(f"PERMISSION_DENIED: Permission denied on '{flags['project']}'")
    if command.endswith("ssh"):
        state["key_stored"] |= "dry-run" not in flags
        return list(ssh_commands(folder, state, command, name, flags))
    if command.endswith("create"):
        return create(state, name, flags)
    if command.endswith("list-instances"):
        return members(state, name, flags)
    if command == "compute instances describe":
        return instance_of(state, name, flags)
    node = node_of(state, name, flags)
    if command.endswith("delete"):
        del state["nodes"][name]
    elif state["next_states"]:
        node["state"] = state["next_states"].pop(0)
    return node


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
    if command.endswith("create") and state.get("slow_create"):
        time.sleep(600)
    elif command.endswith("ssh"):
        for arguments in result:
            if "dry-run" in flags:
                quote = '"{}"'.format if command == "compute ssh" else str
                print(*(quote(word) if " " in word else word for word in arguments))
            elif subprocess.run(arguments).returncode:
                sys.exit(f"{prefix} [{arguments[0]}] exited with return code [255].")
    elif command.endswith(("describe", "list", "list-instances")):
        print(json.dumps(result) if flags.get("format") == "json" else "some: YAML")


def running(state):
    """The internal address behind each name by which ssh can reach a host."""
    found = {}
    for node in state["nodes"].values():
        if node["state"] == "READY":
            for endpoint in node["networkEndpoints"]:
                found[endpoint["accessConfig"]["externalIp"]] = endpoint["ipAddress"]
    for instance in state["instances"].values():
        (interface,) = instance["networkInterfaces"]
        access = interface.get("accessConfigs", [{"natIP": f"compute.{instance['id']}"}])
        found[access[0]["natIP"]] = interface["networkIP"]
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
        if not (address := running(state).get(target)):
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
