from tfrig.common.protocol import AGENT_PORT_OFFSET, GRPC_PORT
from tfrig_ps import healthcheck


def test_the_health_check_asks_at_the_agents_port():
    assert healthcheck.AGENT_PORT == GRPC_PORT + AGENT_PORT_OFFSET
