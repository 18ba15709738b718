"""The resources of the Cloud TPU and Compute Engine APIs, with the rules that their docs give.

Each function of a command takes the state, a name and gcloud's flags.
"""

import contextlib
import fcntl
import json
import math
import os
import re
import time

HOSTS = {"v2-8": 1, "v3-32": 4, "v4-16": 2, "v5litepod-8": 1, "v5litepod-16": 4, "v6e-8": 1}
VERSIONS = {"tpu-ubuntu2204-base", "v2-alpha-tpuv5-lite", "v2-alpha-tpuv5", "v2-alpha-tpuv6e"}
OLDER_IMAGE = "ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e"
# Each machine type's image family, chips, and dimensions of a topology.
MACHINE_TYPES = {
    "tpu7x-standard-4t": ("ubuntu-accel-2404-amd64-tpu-tpu7x", 4, 3),
    "ct5p-hightpu-4t": (OLDER_IMAGE, 4, 3),
    **{f"ct6e-standard-{chips}t": (OLDER_IMAGE, chips, 2) for chips in (1, 4, 8)},
}
COMPUTE = "https://www.googleapis.com/compute/v1"
ALL_APIS = "https://www.googleapis.com/auth/cloud-platform"


class RefusalError(Exception):
    pass


def failed_operation(code, message):
    """As gcloud prints an operation of the Cloud TPU API: the status has no name."""
    return json.dumps({"code": code, "message": message}, indent=2)


def require(condition, field):
    if not condition:
        raise RefusalError(f"Could not fetch resource:\n - Invalid value for field '{field}'")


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


def timestamp(seconds):
    return time.strftime("%Y-%m-%dT%H:%M:%S.123456789Z", time.gmtime(seconds))


# Hosts


def new_machine(state):
    """Its id, internal address and external address, which are both on loopback."""
    state["serial"] += 1
    return str(7000 + state["serial"]), f"127.0.0.{state['serial']}", f"127.9.0.{state['serial']}"


def host_settings(flags, scopes):
    """What gcloud reads when it is called, with the API's default `scopes`."""
    labels = dict(pair.split("=") for pair in flags.get("labels", "").split(",") if pair)
    valid = all(re.fullmatch(r"[a-z0-9_-]{1,63}", it) for pair in labels.items() for it in pair)
    require(valid, "labels")
    files, script = flags.get("metadata-from-file"), ""
    if files:
        escaped = re.fullmatch(r"\^(.+?)\^(.*)", files)
        pairs = escaped[2].split(escaped[1]) if escaped else files.split(",")
        with open(dict(pair.split("=", 1) for pair in pairs)["startup-script"]) as file:
            script = file.read()
    return {"labels": labels, "script": script, "scopes": flags.get("scopes", scopes)}


def power_on(state, addresses, settings):
    state["scopes"] = settings["scopes"]
    state["startup_scripts"] |= dict.fromkeys(addresses, settings["script"])
    state["booting"] += addresses


def root_home(folder, address):
    return os.path.join(folder, "hosts", address, "root")


def boot_new_hosts(folder):
    with opened(folder) as state:
        booting, state["booting"] = state["booting"], []
    for address in booting if state["runs_startup_scripts"] else ():
        import subprocess  # here, since it would double what each call of gcloud costs

        os.makedirs(home := root_home(folder, address), exist_ok=True)
        variables = {**state["host_variables"], "HOME": home}
        subprocess.run(["sh", "-c", state["startup_scripts"][address]], env=variables, check=True)


def free_addresses(state):
    used = sum(
        "externalIp" in endpoint["accessConfig"]
        for node in state["nodes"].values()
        for endpoint in node["networkEndpoints"]
    )
    return state["address_quota"] - used


def describe_region(state, name, flags):
    limit = state["address_quota"]
    usage = limit - free_addresses(state)
    return {"quotas": [{"metric": "IN_USE_ADDRESSES", "limit": float(limit), "usage": usage}]}


# The Cloud TPU API


def tpu_resource(state, kind, name, flags):
    if name not in state[kind] or flags["zone"] != state["zone"]:
        path = f"projects/{state['project']}/locations/{flags['zone']}/{kind}/{name}"
        raise RefusalError(f"NOT_FOUND: Resource '{path}' was not found")
    return state[kind][name]


def node_of(state, name, flags):
    return tpu_resource(state, "nodes", name, flags)


def add_node(state, name, kind, /, public=True, **fields):
    machines = [new_machine(state) for _ in range(HOSTS[kind])]
    state["nodes"][name] = {
        "name": f"projects/{state['project']}/locations/{state['zone']}/nodes/{name}",
        "id": machines[0][0],
        "acceleratorType": kind,
        "runtimeVersion": "tpu-ubuntu2204-base",
        "state": "READY",
        "health": "HEALTHY",
        "schedulingConfig": {},
        "networkEndpoints": [
            {"ipAddress": ip, "port": 8470, "accessConfig": {"externalIp": nat} if public else {}}
            for _, ip, nat in machines
        ],
        **fields,
    }
    return [internal for _, internal, _ in machines]


def node_spec(flags, version):
    if flags["accelerator-type"] not in HOSTS or version not in VERSIONS:
        raise RefusalError("INVALID_ARGUMENT: Cloud TPU received a bad request.")
    settings = host_settings(flags, ALL_APIS)
    return settings, {
        "acceleratorType": flags["accelerator-type"],
        "labels": settings["labels"],
        "runtimeVersion": version,
        "schedulingConfig": {"spot": True} if "spot" in flags else {},
        "public": "internal-ips" not in flags,
    }


def create_node(state, name, flags):
    settings, spec = node_spec(flags, flags["version"])
    if state.pop("name_gets_taken", False):
        add_node(state, name, "v2-8")
    if name in state["nodes"]:
        raise RefusalError(f"ALREADY_EXISTS: Resource '{name}' already exists")
    if spec["public"] and HOSTS[spec["acceleratorType"]] > free_addresses(state):
        raise RefusalError(failed_operation(8, "You have reached IN_USE_ADDRESSES limit."))
    phase = "CREATING" if state.get("slow_create") else "READY"
    power_on(state, add_node(state, name, spec["acceleratorType"], **spec, state=phase), settings)


def describe_node(state, name, flags):
    node = node_of(state, name, flags)
    if state["next_states"]:
        node["state"], _, health = state["next_states"].pop(0).partition(" ")
        node["health"] = health or "HEALTHY"
    return node


def delete_node(state, name, flags):
    if "queuedResource" in node_of(state, name, flags):
        raise RefusalError("FAILED_PRECONDITION: delete the node's queued resource instead")
    del state["nodes"][name]


def create_request(state, name, flags):
    settings, spec = node_spec(flags, flags["runtime-version"])
    if name in state["queuedResources"]:
        raise RefusalError(f"ALREADY_EXISTS: Resource '{name}' already exists")
    if ("max-run-duration" in flags) != (flags.get("provisioning-model") == "flex-start"):
        raise RefusalError("INVALID_ARGUMENT: max_run_duration goes with flex-start")
    state["queuedResources"][name] = {
        "tpu": {"nodeSpec": [{"nodeId": flags["node-id"], "node": spec}]},
        "state": {"state": "WAITING_FOR_RESOURCES"},
        "settings": settings,
    }


def is_granted(state):
    """Capacity comes after so many looks."""
    state["looks_until_granted"] -= 1
    return state["looks_until_granted"] < 0


def describe_request(state, name, flags):
    request = tpu_resource(state, "queuedResources", name, flags)
    if request["state"]["state"] == "WAITING_FOR_RESOURCES" and is_granted(state):
        (spec,) = request["tpu"]["nodeSpec"]
        if state["failed_requests"]:
            error = {"code": 13, "message": state["failed_requests"].pop()}
            request["state"] = {"state": "FAILED", "failedData": {"error": error}}
            return request
        request["state"], node = {"state": "ACTIVE"}, spec["node"]
        path = f"projects/42/locations/{state['zone']}/queuedResources/{name}"
        hosts = add_node(
            state, spec["nodeId"], node["acceleratorType"], **node, queuedResource=path
        )
        power_on(state, hosts, request["settings"])
    return request


def delete_request(state, name, flags):
    (spec,) = tpu_resource(state, "queuedResources", name, flags)["tpu"]["nodeSpec"]
    if spec["nodeId"] in state["nodes"] and "force" not in flags:
        raise RefusalError("FAILED_PRECONDITION: the queued resource has nodes")
    state["nodes"].pop(spec["nodeId"], None)
    del state["queuedResources"][name]


# Compute Engine


def not_found(state, path):
    path = f"projects/{state['project']}/{path}"
    return RefusalError(f"Could not fetch resource:\n - The resource '{path}' was not found")


def require_new(resources, name):
    require(re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", name), "resource.name")
    if name in resources:
        raise RefusalError(f"Could not fetch resource:\n - The resource '{name}' already exists")


def describe_machine_type(state, name, flags):
    if name not in MACHINE_TYPES or flags["zone"] != state["zone"]:
        raise not_found(state, f"zones/{flags['zone']}/machineTypes/{name}")
    return {"name": name}


def instance_of(state, name, flags):
    if name not in state["instances"] or flags["zone"] != state["zone"]:
        raise not_found(state, f"zones/{flags['zone']}/instances/{name}")
    return state["instances"][name]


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
    return internal


def instance_properties(flags):
    machine, model = flags["machine-type"], flags.get("provisioning-model", "STANDARD")
    action = flags.get("instance-termination-action")
    seconds = int(flags.get("max-run-duration", "0s").removesuffix("s"))
    require(flags["image-family"] == MACHINE_TYPES[machine][0], "sourceImage")
    require(flags["image-project"] == "ubuntu-os-accelerator-images", "sourceImage")
    require(flags.get("maintenance-policy") == "TERMINATE", "onHostMaintenance")
    require(machine != "ct6e-standard-8t" or flags.get("threads-per-core") == "1", "threadsPerCore")
    require(not seconds or (action and 30 <= seconds <= 120 * 86400), "maxRunDuration")
    require(model != "FLEX_START" or 600 <= seconds <= 7 * 86400, "maxRunDuration")
    require(not action or seconds or model != "STANDARD", "instanceTerminationAction")
    if model == "RESERVATION_BOUND":
        is_specific = flags.get("reservation-affinity") == "specific" and flags["reservation"]
        require(action == "DELETE" and is_specific, "reservationAffinity")
    scheduling = {"provisioningModel": model, "instanceTerminationAction": action}
    scheduling |= {"maxRunDuration": {"seconds": str(seconds)}} if seconds else {}
    return {
        "settings": host_settings(flags, "https://www.googleapis.com/auth/devstorage.read_only"),
        "scheduling": scheduling,
        "machineType": machine,
        "public": "no-address" not in flags,
    }


def start_instance(state, name, settings, **properties):
    start = {"labels": settings["labels"], "lastStartTimestamp": timestamp(time.time())}
    power_on(state, [add_instance(state, name, **properties, **start)], settings)


def create_instance(state, name, flags):
    require_new(state["instances"], name)
    properties = instance_properties(flags)
    if flags.get("provisioning-model") == "FLEX_START":
        wait = int(flags["request-valid-for-duration"].removesuffix("s"))
        require(90 <= wait <= 7200, "requestValidForDuration")
    start_instance(state, name, **properties)
    if flags.get("provisioning-model") == "FLEX_START" and state["looks_until_granted"] > 0:
        state["instances"][name]["status"] = "PENDING"
        raise RefusalError("no answer within 1800 seconds")


def remove_instance(state, name, operation, **fields):
    target = state["instances"].pop(name)["id"]
    state["operations"].append({"targetId": target, "operationType": operation, **fields})


def describe_instance(state, name, flags):
    instance = instance_of(state, name, flags)
    if instance["status"] == "PENDING" and is_granted(state):
        instance["status"] = "RUNNING"
        if state["failed_requests"]:
            remove_instance(
                state, name, "insert", error={"message": state["failed_requests"].pop()}
            )
    return instance_of(state, name, flags)


def delete_instance(state, name, flags):
    instance_of(state, name, flags)
    remove_instance(state, name, "delete")


def list_operations(state, _, flags):
    return [it for it in state["operations"] if flags["filter"] == f"targetId={it['targetId']}"]


def create_template(state, name, flags):
    require_new(state["templates"], name)
    state["templates"][name] = instance_properties(flags)


def create_policy(state, name, flags):
    require_new(state["policies"], name)
    require(flags["type"] == "high-throughput", "workloadPolicy.type")
    state["policies"][name] = flags["accelerator-topology"]


def delete_part(state, kind, name):
    if name not in state[kind]:
        raise not_found(state, f"{kind}/{name}")
    if any(group.get(kind) == name for group in state["groups"].values()):
        raise RefusalError(f"The resource '{name}' is already being used by a group")
    del state[kind][name]


def delete_template(state, name, flags):
    delete_part(state, "templates", name)


def delete_policy(state, name, flags):
    delete_part(state, "policies", name)


def create_group(state, name, flags):
    require_new(state["groups"], name)
    region = f"projects/{state['project']}/regions/{state['zone'].rpartition('-')[0]}"
    policy = flags["workload-policy"].removeprefix(f"{region}/resourcePolicies/")
    require(policy != flags["workload-policy"], "workloadPolicy")
    template = state["templates"][flags["template"]]
    _, chips, dimensions = MACHINE_TYPES[template["machineType"]]
    grid, size = [*map(int, state["policies"][policy].split("x"))], int(flags["size"])
    require(len(grid) == dimensions and math.prod(grid) == chips * size, "targetSize")
    require(flags.get("target-size-policy-mode") == "bulk", "targetSizePolicy")
    require(flags.get("default-action-on-vm-failure") == "do-nothing", "defaultActionOnFailure")
    scheduling = template["scheduling"]
    if scheduling["provisioningModel"] == "SPOT":
        require(scheduling["instanceTerminationAction"] == "STOP", "instanceTerminationAction")
    if "maxRunDuration" in scheduling:
        require(scheduling["provisioningModel"] in ("STANDARD", "FLEX_START"), "maxRunDuration")
    state["groups"][name] = {
        "place": f"zones/{flags['zone']}",
        "members": [f"{name}-{state['serial']}x{index}" for index in range(size)],
        "description": flags.get("description", ""),
        "templates": flags["template"],
        "policies": policy,
        "slice": "ACTIVATING",
    }


def group_of(state, name, flags):
    place = f"zones/{flags['zone']}" if "zone" in flags else f"regions/{flags['region']}"
    if state["groups"].get(name, {}).get("place") != place:
        raise not_found(state, f"{place}/instanceGroupManagers/{name}")
    return state["groups"][name]


def describe_group(state, name, flags):
    group, status = group_of(state, name, flags), {}
    if group.get("slice") == "ACTIVATING" and group["members"][0] in state["instances"]:
        group["slice"] = "ACTIVE"  # a look later than its instances run
    elif group.get("slice") == "ACTIVATING" and is_granted(state):
        for member in group["members"]:
            start_instance(state, member, **state["templates"][group["templates"]])
    elif group.get("slice") == "ACTIVATING":
        error = {"errors": [{"message": "Waiting for resources."}]}
        status["bulkInstanceOperation"] = {"lastProgressCheck": {"error": error}}
    if "slice" in group:
        status["appliedAcceleratorTopologies"] = [{"state": group["slice"]}]
    described = {"description": group["description"]} if "description" in group else {}
    return {"name": name, "targetSize": len(group["members"]), "status": status, **described}


def members(state, name, flags):
    prefix = f"{COMPUTE}/projects/{state['project']}/zones/{state['zone']}/instances"
    return [
        {"instance": f"{prefix}/{member}", "currentAction": "CREATING"}
        if member not in state["instances"]
        else {
            "instance": f"{prefix}/{member}",
            "currentAction": "NONE",
            "instanceStatus": state["instances"][member]["status"],
        }
        for member in group_of(state, name, flags)["members"]
    ]


def delete_group(state, name, flags):
    for member in group_of(state, name, flags)["members"]:
        state["instances"].pop(member, None)
    del state["groups"][name]


def preempt(state, name):
    """Each kind shows it in its own way."""
    if name in state["queuedResources"]:
        del state["nodes"][name]
        state["queuedResources"][name]["state"] = {
            "state": "SUSPENDED",
            "stateInitiator": "SERVICE",
        }
    elif name in state["nodes"]:
        state["nodes"][name]["state"] = "PREEMPTED"
    elif name in state["groups"]:
        state["groups"][name]["slice"] = "FAILED"
        for member in state["groups"][name]["members"]:
            state["instances"][member]["status"] = "TERMINATED"
    else:
        remove_instance(state, name, "compute.instances.preempted")


# The REST APIs and the metadata server, as a host sees them

ACCOUNT = "42-compute@developer.gserviceaccount.com"
COLLECTIONS = {
    "nodes": ("tpu.nodes", node_of, delete_node),
    "queuedResources": ("tpu.nodes", None, delete_request),
    "instances": ("compute.instances", instance_of, delete_instance),
    "instanceGroupManagers": ("compute.instanceGroupManagers", describe_group, delete_group),
}


def serve(state, method, path, headers):
    """The status and the body."""
    if path.startswith("/computeMetadata/v1/instance/service-accounts/default/"):
        if headers["Metadata-Flavor"] != "Google" or not state["has_service_account"]:
            return 404, "not found"
        return 200, ACCOUNT if path.endswith("/email") else json.dumps({"access_token": "secret"})
    place = "(?:/tpu/v2/projects/{0}/locations|/compute/v1/projects/{0}/zones)"
    pattern = rf"{place.format(state['project'])}/([\w-]+)/(\w+)/([\w-]+)(\?force=true)?"
    parts = re.fullmatch(pattern, path)
    if not parts or headers["Authorization"] != "Bearer secret":
        return 400, "bad request"
    zone, collection, name, force = parts.groups()
    prefix, describe, delete = COLLECTIONS[collection]
    permission = f"{prefix}.{method.lower()}"
    refusal = f"Permission '{permission}' denied on '{path}'" * (permission in state["denied"])
    if state["scopes"] != ALL_APIS:
        refusal = "Request had insufficient authentication scopes."
    if refusal:
        return 403, json.dumps({"error": {"code": 403, "message": refusal}})
    try:
        flags = {"zone": zone} | ({"force": ""} if force else {})
        return 200, json.dumps((describe if method == "GET" else delete)(state, name, flags) or {})
    except RefusalError as error:
        return 404 if "not found" in str(error) else 400, str(error)
