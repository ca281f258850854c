import random
import time

import pytest

from instep.discovery.hostlist import expand
from instep.errors import UsageError

CASES = {
    "gpu7": "gpu7",
    "gpu[08-11]": "gpu08 gpu09 gpu10 gpu11",
    "gpu[9-10,2],login": "gpu9 gpu10 gpu2 login",
    "n[1-002],n[01-2]": "n1 n2 n01 n02",
    "n[1-2],n[2-3]": "n1 n2 n2 n3",
    "a[1-2]b[1-2]c[7,9]": "a1b1c7 a1b1c9 a2b1c7 a2b1c9 a1b2c7 a1b2c9 a2b2c7 a2b2c9",
    "n[1-2]-ib.example": "n1-ib.example n2-ib.example",
    "a,,b c\n": "a b c",
    "": "",
}


@pytest.mark.parametrize(("text", "hosts"), CASES.items())
def test_ranges_keep_order_padding_and_repeats(text, hosts):
    assert expand(text) == hosts.split()


@pytest.mark.parametrize("text", ["n[1-2", "n1]", "n[]", "n[3-1]", "n[a-c]", "n[1-5:2]", "n[[1]]", "n[1,]"])
def test_a_malformed_list_is_quoted(text):
    with pytest.raises(UsageError) as refusal:
        expand(text)
    assert text in str(refusal.value)


@pytest.mark.parametrize("text", ["n[0-100000]", "n[1-999999999999999999]", "a[1-9999]b[1-9999]c[1-9999]"])
def test_too_many_hosts_are_refused_before_they_are_listed(text):
    started = time.process_time()
    with pytest.raises(UsageError, match="100,000"):
        expand(text)
    assert time.process_time() - started < 1
    assert len(expand("n[1-100000]")) == 100_000


def test_any_text_gives_hosts_or_a_usage_error():
    rng = random.Random(0)
    for _ in range(3000):
        try:
            hosts = expand("".join(rng.choices("n01-,[] ²", k=rng.randrange(10))))
        except UsageError:
            continue
        assert all(host and not set(host) & set("[], ") for host in hosts)


def test_random_lists_expand_as_slurm_expands_them(slurm):
    rng = random.Random(1)

    def span():
        low = rng.randrange(120)
        return f"{low:0{rng.randint(1, 3)}}" + rng.choice(["", f"-{low + rng.randrange(3)}"])

    def entry():
        return "".join(f"{name}[{span()},{span()}]" for name in "rcn"[: rng.randint(1, 3)])

    text = ",".join(entry() for _ in range(40))
    assert expand(text) == slurm.run("head", ["scontrol", "show", "hostnames", text]).stdout.split()
