"""Scripts that several test files launch."""

from support.jobs import RUNTIME

ASKING = (
    RUNTIME
    + """
loader = instep.DataLoader(torch.arange(10**5), batch_size=1, num_workers=1)
for step, batch in enumerate(loader):
    instep.all_reduce(torch.ones(1))
    if instep.should_stop():
        print("stopped at", step)
        sys.exit(instep.STOPPED)
    if step == 3:
        print("training as", os.getpid(), "of", instep.world_size(), "attempt", os.environ["INSTEP_ATTEMPT"])
    time.sleep(0.02)
"""
)
