"""The system's programs end, one way or another."""

from provision.agent.runtime.process import run


def test_one_that_hangs_is_ended_and_its_output_kept():
    ran = run(["sh", "-c", "echo begun; sleep 600"], timeout=0.5)
    assert ran.status == 124 and ran.output.startswith("begun\n") and "timed out" in ran.output
