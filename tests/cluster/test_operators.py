"""Tests leader election, the watched scope, the limit on concurrent rollouts, and RBAC."""

import itertools
import signal

from chiasm.cluster import objects
from tests.support.cluster.installed import HOLLOW, MODELS, SYSTEM
from tests.support.cluster.models import resource
from tests.support.processes import wait_until


def test_one_namespace_needs_only_roles_and_a_frozen_leader_never_acts_again(cluster, hollow):
    cluster.upgrade(f"watchNamespace={MODELS}", "operator.replicas=2")
    try:
        assert "chiasm" not in cluster.kubectl("get", "clusterroles,clusterrolebindings").stdout
        wait_until(lambda: len(cluster.pods(component="operator")) == 2)
        model = hollow("one").wait_until_served()
        outside = resource("outside", {"model": {"source": "pvc://a"}})
        cluster.call("POST", objects.MODEL_DEPLOYMENT.path(SYSTEM), outside)

        standby, leader = sorted(cluster.pods(component="operator"), key=lambda pod: "gets the traffic" in log(pod))
        assert "is now the leader" in log(leader)
        assert "is now the leader" not in log(standby)
        leader.signal(signal.SIGSTOP)
        model.patch(decoder={"replicas": 2})
        wait_until(lambda: model.status["decoder"]["ready"] == 2)
        model.patch(decoder={"replicas": 3})
        leader.signal(signal.SIGCONT)
        wait_until(lambda: "is lost" in log(leader) and model.status["decoder"]["ready"] == 3)
        assert "Scaled the" not in log(leader)
        assert "status" not in cluster.get(objects.MODEL_DEPLOYMENT, "outside", SYSTEM)
        cluster.call("DELETE", objects.MODEL_DEPLOYMENT.path(SYSTEM, "outside"))
    finally:
        cluster.upgrade("watchNamespace=", "operator.replicas=1")


def log(pod):
    return pod.log_file.read_text()


def test_a_new_default_image_rolls_one_model_at_a_time_and_a_stuck_one_gives_way(cluster, hollow):
    cluster.images["hollow:2"] = cluster.images[HOLLOW]
    cluster.upgrade(f"image.cpu={HOLLOW}")
    try:
        models = [hollow(name, image=None).wait_until_served() for name in ("one", "two")]
        stuck = hollow("three").wait_until_served()
        stuck.patch(image="absent:1")
        stuck.wait_for("UpToDate", "ImagePullFailed")
        cluster.upgrade("image.cpu=hollow:2")
        for model in models:
            wait_until(lambda: model.status["active"]["image"] == "hollow:2")  # noqa: B023
            model.wait_until_drained()
        events = sorted(cluster.list(objects.EVENT), key=lambda event: int(event["metadata"]["resourceVersion"]))
        uids = [cluster.resources[model.key]["metadata"]["uid"] for model in models]
        own = [each for each in events if each["involvedObject"].get("uid") in uids]
        steps = [each["involvedObject"]["name"] for each in own if each["reason"] in ("Starting", "Promoted")][4:]
        assert len(steps) == 4
        assert len(list(itertools.groupby(steps))) == 2
        assert "Queued" in [each["reason"] for each in own]
        assert stuck.ask().choices
    finally:
        cluster.upgrade("image.cpu=")


def test_gateways_are_replaced_under_load(cluster, hollow):
    with hollow("one").wait_until_served().under_load() as outcomes:
        cluster.upgrade("gateway.settings.maxBodyMib=32")
        wait_until(lambda: len(cluster.pods(component="gateway")) == 2)
    assert outcomes


def test_neither_account_may_do_more_than_it_must(cluster):
    def may(account, *action):
        user = f"--as=system:serviceaccount:{SYSTEM}:chiasm-{account}"
        return cluster.kubectl("-n", MODELS, "auth", "can-i", user, *action, check=False).stdout.strip() == "yes"

    assert may("gateway", "list", "pods")
    assert not any(may("gateway", *action) for action in [("get", "secrets"), ("patch", "modeldeployments")])
    assert not any(
        may("operator", *it) for it in [("list", "secrets"), ("patch", "modeldeployments"), ("create", "pods")]
    )
