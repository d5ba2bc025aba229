from pathlib import Path

from tfrig import assert_balanced

SCRIPT = Path(__file__).parent.parent / "parameter_server.py"


def test_training_survives_the_loss_of_a_worker(tfrig_cluster):
    run = tfrig_cluster.run(SCRIPT, "25")
    victim = run.wait_until_busy()[-1]
    tfrig_cluster.fault("kill", victim)
    tfrig_cluster.fault("clear", victim)
    result = run.wait()
    assert result.status == "finished", result.error
    assert_balanced(result, tolerance=0.6)  # the victim misses the seconds that it takes to start again
