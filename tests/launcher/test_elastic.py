import signal
import subprocess
import time

from support.cluster import wait_until
from support.jobs import INSTEP, PLAIN
from support.programs import ASKING


def test_over_ssh_a_job_goes_on_without_a_cut_off_host_and_takes_it_back(jobs, cluster):
    jobs.script(ASKING)
    job = jobs.start("--hosts node1:1,node2:1 --nnodes 1:2 --node-timeout 4 --grace 1", on=(cluster, "head"))
    job.wait_for("of 2 attempt", 2)
    cluster.cut("node2")
    job.wait_for("going on without it")
    assert not any("train.py" in command for command in cluster.survivors("node2", within_s=2))
    job.wait_for("of 1 attempt")
    cluster.mend("node2")
    job.wait_for("of 2 attempt", 4)
    job.signal(signal.SIGTERM)
    report = job.finish(75).report
    assert (report["restarts"], report["resizes"]) == (0, 2)


def test_a_node_beyond_the_most_waits_for_a_place(jobs, cluster):
    jobs.script(ASKING)

    def node(host):
        return jobs.start("-n 1 --nnodes 1:2 --rdzv-endpoint node1", on=(cluster, host))

    first = node("node1")
    first.wait_for("of 1 attempt 0")
    second = node("node2")
    second.wait_for("of 2 attempt 1")
    assert first.out.count("stopped at") == 1
    third = node("node3")
    third.wait_for("waits for a place")
    second.signal(signal.SIGTERM)
    assert "this node has left the job" in second.finish(75).err
    third.wait_for("of 2 attempt")
    third.signal(signal.SIGKILL)
    first.wait_for("host node3 was lost")
    wait_until(lambda: "of 1 attempt" in first.out.splitlines()[-1])
    first.signal(signal.SIGTERM)
    assert first.finish(75).report["restarts"] == 0
    third.finish(-9)


def batch(jobs, slurm, options, sbatch_options=()):
    jobs.script(f"#!/bin/sh\nexec {INSTEP} run --log-dir logs {options} train.py\n", name="job.sh")
    words = [
        "sbatch",
        "--parsable",
        "-N2",
        "--output=out.txt",
        "--open-mode=append",
        *sbatch_options,
        "job.sh",
    ]
    (jobs.folder / "out.txt").touch()
    return slurm.run("head", words).stdout.strip()


def wait_for_output(jobs, text, times=1):
    def seen():
        return (jobs.folder / "out.txt").read_text()

    try:
        wait_until(lambda: seen().count(text) >= times, 120, repr(text))
    except AssertionError as error:
        raise AssertionError(f"{error}\n{seen()}") from None
    return seen()


def state_of(slurm, job):
    return slurm.run("head", ["squeue", "-h", "--states=all", "-j", job, "-o", "%T"]).stdout.strip()


def test_slurm_requeues_a_stopped_job_and_not_a_cancelled_one(jobs, cluster):
    cluster.start_slurm(kill_wait_s=30)
    jobs.script(ASKING)
    job = batch(jobs, cluster, "-n 1 --requeue")
    wait_for_output(jobs, "training as", 2)
    cluster.run("head", ["scancel", "--batch", "--signal=USR1", job])
    wait_for_output(jobs, "back in the queue")
    wait_until(lambda: state_of(cluster, job) == "PENDING")

    def started_again():
        # Slurm delays a requeued job by two minutes, and does so anew if it starts in the second that it ended.
        cluster.run("head", ["scontrol", "update", f"JobId={job}", "StartTime=now"], check=False)
        return (jobs.folder / "out.txt").read_text().count("training as") == 4 or time.sleep(1)

    wait_until(started_again, 120)
    wait_for_output(jobs, "training as", 4)
    cluster.run("head", ["scancel", job])
    seen = wait_for_output(jobs, "not requeued")
    assert seen.count("stopped at") == 4
    assert seen.count("(status 75)") == 2
    wait_until(lambda: state_of(cluster, job) == "CANCELLED")


def test_the_nearing_end_of_the_allocation_stops_the_job(jobs, slurm):
    jobs.script(ASKING)
    job = batch(jobs, slurm, "-n 1 --save-grace 10m", ["--time=1"])
    seen = wait_for_output(jobs, "stopped by the end of the Slurm allocation")
    assert seen.count("stopped at") == 2
    wait_until(lambda: "ExitCode=75:0" in slurm.run("head", ["scontrol", "show", "job", job]).stdout)


def test_killing_the_launcher_in_an_allocation_leaves_nothing(jobs, slurm):
    jobs.script(
        PLAIN, 'subprocess.Popen(["sleep", "600"], start_new_session=True); print("ready"); time.sleep(600)'
    )
    job = jobs.start(
        "-n 2",
        on=(slurm, "head"),
        before=["salloc", "-N2", "sh", "-c", '"$@"; read -r _', "sh"],
        stdin=subprocess.PIPE,
    )
    job.wait_for("ready", 4)
    next(p for p in slurm.processes("head") if p.name() == "instep").kill()
    assert slurm.survivors("node1", "node2", within_s=20) == []
    job.process.communicate("\n")


def test_when_every_node_of_an_elastic_job_is_preempted_it_stops(jobs, slurm):
    jobs.script(PLAIN, "signal.signal(15, lambda *_: sys.exit(75))\nprint('ready'); time.sleep(600)")
    job = batch(jobs, slurm, "-n 1 --nnodes 1:2")
    wait_for_output(jobs, "ready", 2)
    for host in ("node1", "node2"):
        next(
            p for p in slurm.processes(host) if p.cmdline()[1:] == ["-P", "-m", "instep.launcher.remote"]
        ).terminate()
    wait_for_output(jobs, "stopped by SIGTERM")
    wait_until(lambda: state_of(slurm, job) == "FAILED")
