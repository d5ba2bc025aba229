"""Finding the nodes, and knowing which of them are alive."""

import ipaddress
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

from tfrig.common.errors import TfrigError
from tfrig.common.job import Address, Nodes
from tfrig.common.protocol import AGENT_PORT_OFFSET, GRPC_PORT, LEASE_SECONDS
from tfrig.common.record import Role, name_order
from tfrig_ps.agent import Agent, visible_gpus
from tfrig_ps.api import AgentServer
from tfrig_ps.cgroup import Cgroup
from tfrig_ps.sampler import Sampler
from tfrig_trainer.member import AgentMember, Leased, Member, Unreachable, ask, dial
from tfrig_trainer.recorder import Recorder

SEARCH_SECONDS = 0.5
#: How long the start of a run waits for nodes that have not answered yet.
GATHER_SECONDS = 20.0


class Fleet:
    def __init__(self, nodes: Nodes, recorder: Recorder) -> None:
        self.nodes = nodes
        self._recorder = recorder
        self._members: dict[tuple[str, int], Member | None] = {}  # None while it is being contacted
        self._refusal: TfrigError | None = None
        self._closed = False
        self.own_sampler = Sampler(Cgroup() if recorder.result.runtime == "docker" else None)
        self.own = self._start_own_agent()

    def _begin_search(self) -> None:
        if self.nodes.spec:
            from tfrig_trainer.probe import probe_cluster  # only such runs pay for importing gRPC

            self.nodes.addresses = probe_cluster(self.nodes.spec)
        for role in ("ps", "worker"):  # apart, so that a slow look-up of one name does not hold up the other
            threading.Thread(target=self._search, args=(role,), daemon=True).start()

    def alive(self, role: Role) -> list[Member]:
        members = [m for m in list(self._members.values()) if m and m.address.role == role and not m.lost]
        return sorted(members, key=lambda member: name_order(member.address.name))

    def gather(self, *, every_worker: bool) -> None:
        """Wait for the nodes that the run starts with. Training can begin without all its workers."""
        self._begin_search()
        deadline = time.monotonic() + GATHER_SECONDS
        while True:
            self._recorder.channel.check_stop()
            if self._refusal:
                raise self._refusal
            ps, workers = self.alive("ps"), self.alive("worker")
            if len(ps) >= self.nodes.ps and len(workers) >= self.nodes.workers:
                return
            if time.monotonic() > deadline:
                break
            time.sleep(0.02)
        found = (
            f"Only {len(ps)} of {self.nodes.ps} ps and {len(workers)} of {self.nodes.workers} workers answered "
            f"within {GATHER_SECONDS:.0f} s ({', '.join(m.address.name for m in ps + workers) or 'none'})."
        )
        if every_worker or not workers or len(ps) < self.nodes.ps:
            raise TfrigError(f"{found} Check that the others are running.")
        self._recorder.event("worker-late", None, f"{found} The others can join later.")

    def own_host(self) -> str:
        """The address at which the nodes reach this trainer."""
        if self.nodes.trainer_host:
            return self.nodes.trainer_host
        hosts = []
        for peer in (member.address for member in self.alive("ps") + self.alive("worker")):
            family, _, _, _, where = socket.getaddrinfo(peer.host, peer.port, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, socket.SOCK_DGRAM) as route:
                route.connect(where)  # sends nothing: it only picks the interface
                hosts.append(str(route.getsockname()[0]))
        if not hosts:
            raise TfrigError("Every node was lost before the run began. Start them again.")
        # A task on this same machine may be reached over loopback, which is no use to the others.
        return min(hosts, key=lambda host: ipaddress.ip_address(host).is_loopback)

    def own_port(self) -> int:
        """A port for a server in this trainer."""
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            return self.nodes.trainer_port or int(probe.getsockname()[1])

    def close(self) -> None:
        self._closed = True
        members = [*self.alive("worker"), *self.alive("ps"), self.own]
        with ThreadPoolExecutor(len(members)) as pool:
            list(pool.map(lambda member: member.release(), members))

    def _start_own_agent(self) -> AgentMember:
        """The trainer measures itself as any node does."""
        agent = Agent(self.own_sampler, self.nodes.trainer_port, visible_gpus())
        agent.prepare(preload=False)
        api = AgentServer(agent, "127.0.0.1", 0)
        threading.Thread(target=api.serve_forever, args=(None,), daemon=True).start()
        port = api.server_address[1] - AGENT_PORT_OFFSET
        address = Address(name=self.nodes.trainer_name, role="trainer", host="127.0.0.1", port=port)
        return AgentMember(address, self._recorder)

    def _search(self, role: Role) -> None:
        while not self._closed:
            for address in self._addresses(role):
                key = (address.host, address.port)
                member = self._members.get(key)
                if key not in self._members or (member and member.lost):
                    self._members[key] = None
                    threading.Thread(target=self._enlist, args=(address,), daemon=True).start()
            time.sleep(SEARCH_SECONDS)

    def _addresses(self, role: Role) -> list[Address]:
        if self.nodes.addresses is not None:
            return [address for address in self.nodes.addresses if address.role == role]
        if not (self.nodes.ps if role == "ps" else self.nodes.workers):
            return []
        try:
            hosts = socket.gethostbyname_ex(role)[2]
        except OSError:
            return []
        return [Address(name="", role=role, host=host, port=GRPC_PORT) for host in hosts]

    def _enlist(self, address: Address) -> None:
        member = None
        with suppress(OSError, Unreachable):
            member = self._lease(address if address.name else self._identify(address))
        if member is None:
            del self._members[address.host, address.port]
        elif self._closed:
            member.release()
        else:
            self._members[address.host, address.port] = member

    def _identify(self, address: Address) -> Address:
        """Only once it answers, since Docker gives a stopped container's address to the next one that starts."""
        with closing(dial(address)) as connection:
            ask(connection, "/status", None)
        if address not in self._addresses(address.role):
            raise Unreachable(f"it is no {address.role}")
        name = socket.gethostbyaddr(address.host)[0].partition(".")[0]  # Docker answers with "container.network"
        return address.model_copy(update={"name": name})

    def _lease(self, address: Address) -> Member | None:
        """Take the node. A lease that nobody renews is waited out; one that is renewed ends this run."""
        if not address.has_agent:
            from tfrig_trainer.plain_server import PlainMember  # only such runs pay for importing gRPC

            member = PlainMember(address)
            self._recorder.node(address.name, address.role)
            return member
        idle_seconds = -1.0
        deadline = time.monotonic() + 2 * LEASE_SECONDS
        while time.monotonic() < deadline:
            try:
                return AgentMember(address, self._recorder)
            except Leased as refusal:
                with closing(dial(address)) as connection:
                    report = ask(connection, "/status", None)
                if report.run_id and report.lease_idle_seconds < idle_seconds:
                    self._refusal = TfrigError(
                        f"{address.name} cannot be used: {refusal}. Wait for that run to end, or stop it."
                    )
                    return None
                idle_seconds = report.lease_idle_seconds
                time.sleep(0.2)
        return None
