"""The nodes of a run: finding and leasing them, knowing which are alive, and starting their servers."""

import ipaddress
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from concurrent.futures import wait as wait_for
from contextlib import suppress
from random import SystemRandom

from tfrig.common.cluster_spec import Jobs
from tfrig.common.errors import TfrigError, Unavailable
from tfrig.common.job import Address, Nodes
from tfrig.common.protocol import AGENT_PORT_OFFSET, GRPC_PORT, LEASE_SECONDS, Launch
from tfrig.common.result import Role, name_order
from tfrig_ps.agent import Agent, visible_gpus
from tfrig_ps.agent_server import AgentServer
from tfrig_ps.metrics import NoSampler, Sampler, own_cgroup
from tfrig_ps.port_guard import IpAddress, SpecPeers, start_guard
from tfrig_trainer.nodes.file_transfer import ChangeFetcher, deliver, keep_stray_files, report_removed_files
from tfrig_trainer.nodes.node_client import INSPECT_SECONDS, AgentClient, Leased, NodeClient, Unreachable, read_status
from tfrig_trainer.recorder import Recorder

log = logging.getLogger(__name__)


SEARCH_SECONDS = 0.5
#: How long the start of a run waits for nodes that have not answered yet.
GATHER_SECONDS = 20.0
#: How long a run waits for a lost node that it cannot do without.
RETURN_SECONDS = 60.0
#: The ports for the trainer's own server. They lie above those of local nodes, and below the kernel's ephemeral ports:
#: an outgoing connection could take one of those in the seconds before a script starts its server.
OWN_PORTS = range(30_000, 32_768)


def free_port(ports: Sequence[int]) -> int:
    for port in SystemRandom().sample(ports, len(ports)):
        with suppress(OSError), socket.socket() as probe:  # an error means that the port is taken
            probe.bind(("", port))
            return port
    raise TfrigError(f"The trainer found no free port from {ports[0]} to {ports[-1]}. End what listens on them.")


class NodeDirectory:
    """The nodes of one run. Background threads keep looking for nodes, and lease each one that answers."""

    def __init__(self, nodes: Nodes, recorder: Recorder, check_stop: Callable[[], None]) -> None:
        self.nodes = nodes
        self._check_stop = check_stop
        self._recorder = recorder
        self._clients: dict[tuple[str, int], NodeClient | None] = {}  # None while it is being contacted
        self._fatal_error: TfrigError | None = None
        self._closed = False
        self._timeout_scale = nodes.patience
        self._receiving: set[NodeClient] = set()
        self._fetchers: list[ChangeFetcher] = []
        self.own_sampler = Sampler(own_cgroup() if nodes.in_containers else None)
        self._peers: SpecPeers | None = None
        try:  # first, since the guard covers only the threads that start after it
            self._peers = guard_trainer(nodes.spec, recorder)
        except TfrigError as error:
            self._fatal_error = error
        self.own = self._start_own_agent(nodes.trainer_name, "trainer", self.own_sampler)
        self._evaluator: AgentClient | None = None

    def add_evaluator(self) -> AgentClient:
        """Start and return a second node inside the trainer's, which shares its CPUs and its files."""
        name = self.nodes.trainer_name.removesuffix("trainer") + "evaluator"
        self._evaluator = self._start_own_agent(name, "evaluator", NoSampler())
        return self._evaluator

    def _begin_search(self) -> None:
        if self.nodes.spec:
            from tfrig_trainer.nodes.preflight import check_cluster  # only such runs pay for importing gRPC

            self.nodes.addresses = check_cluster(self.nodes.spec)
        for role in ("ps", "worker"):  # apart, so that a slow look-up of one name does not hold up the other
            threading.Thread(target=self._search, args=(role,), daemon=True).start()

    def alive(self, role: Role) -> list[NodeClient]:
        clients = [
            node for node in list(self._clients.values()) if node and node.address.role == role and not node.lost
        ]
        return sorted(clients, key=lambda client: name_order(client.address.name))

    def gather(self, *, every_worker: bool) -> dict[Role, list[NodeClient]]:
        """Wait for the nodes that the run starts with, and return them. Training can begin without all its workers."""
        if self._fatal_error:
            raise self._fatal_error
        self._send_files(self.own)
        self._begin_search()
        for is_late in self._ticks(GATHER_SECONDS):
            ps = self.alive("ps")
            workers = self.alive("worker")
            if len(ps) >= self.nodes.ps and len(workers) >= self.nodes.workers:
                return {"ps": ps, "worker": workers}
            if is_late:
                break
        names = ", ".join(node.address.name for node in ps + workers) or "none"
        found = (
            f"Only {len(ps)} of {self.nodes.ps} ps and {len(workers)} of {self.nodes.workers} workers answered "
            f"within {GATHER_SECONDS * self._timeout_scale:.0f} s ({names})."
        )
        if every_worker or not workers or len(ps) < self.nodes.ps:
            raise TfrigError(f"{found} Check that the others are running.")
        self._recorder.event("worker-late", None, f"{found} The others can join later.")
        return {"ps": ps, "worker": workers}

    def await_ps(self, before: Sequence[NodeClient]) -> list[NodeClient]:
        """Wait until there are as many ps tasks as ``before`` one was lost, and return them."""
        ticks = self._ticks(RETURN_SECONDS)
        while len(alive := self.alive("ps")) < len(before):
            if next(ticks):
                missing = sorted({node.address.name for node in before} - {node.address.name for node in alive})
                raise self._not_back(", ".join(missing))
        return alive[: len(before)]

    def await_return(self, address: Address) -> NodeClient:
        """Wait until the node of that name answers again, and return its new client."""
        ticks = self._ticks(RETURN_SECONDS)
        while not (found := [node for node in self.alive(address.role) if node.address.name == address.name]):
            if next(ticks):
                raise self._not_back(address.name)
        return found[0]

    def stable_host(self, address: Address) -> str:
        """Return a host that still leads to the node after a restart: a replica's name, and not its IP address."""
        if not (service := self.nodes.services.get(address.role)):
            return address.host
        return self.nodes.host_pattern.format(name=address.name, service=service)

    @property
    def has_plain_servers(self) -> bool:
        """Whether some servers are someone else's, and outlive the run."""
        return not all(address.has_agent for address in self.nodes.addresses)

    def own_host(self) -> str:
        """Return the address at which the nodes reach this trainer."""
        if self.nodes.trainer_host:
            return self.nodes.trainer_host
        hosts = []
        for peer in (client.address for client in self.alive("ps") + self.alive("worker")):
            family, _, _, _, where = socket.getaddrinfo(peer.host, peer.port, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, socket.SOCK_DGRAM) as route:
                route.connect(where)  # sends nothing: it only picks the interface
                hosts.append(str(route.getsockname()[0]))
        if not hosts:
            raise TfrigError("Every node was lost before the run began. Start them again.")
        # A task on this same machine may be reached over loopback, which is no use to the others.
        return min(hosts, key=lambda host: ipaddress.ip_address(host).is_loopback)

    def own_port(self) -> int:
        """Return a port for a server in this trainer, which will listen on every address, behind the guard if any."""
        return self.nodes.trainer_port or free_port(OWN_PORTS)

    def close(self, *, ran_users_code: bool) -> list[str]:
        """Fetch the last files, and release the nodes. Return an error for each node that has to keep its files."""
        self._closed = True
        if self._evaluator:
            self._evaluator.release()
        clients = [*self.alive("worker"), *self.alive("ps"), self.own]
        agents = [client for client in clients if isinstance(client, AgentClient)]
        keeps_stray_files = ran_users_code and self.nodes.in_containers
        with ThreadPoolExecutor(len(clients)) as pool:
            if self._fetchers or keeps_stray_files:
                wait_for([agent.stop() for agent in agents], INSPECT_SECONDS)
            errors = [error for error in pool.map(ChangeFetcher.finish, self._fetchers) if error]
            report_removed_files(self._fetchers, self._recorder)
            if keeps_stray_files:
                list(pool.map(lambda agent: keep_stray_files(agent, self._recorder), agents))
            list(pool.map(lambda client: client.release(), clients))
        return errors

    def _ticks(self, seconds: float) -> Iterator[bool]:
        """Yield, after each short pause, whether the time is up. It starts again while a node is being sent files."""
        deadline = time.monotonic() + seconds * self._timeout_scale
        while True:
            self._check_stop()
            if self._fatal_error:
                raise self._fatal_error
            time.sleep(0.02)
            if self._receiving:
                deadline = max(deadline, time.monotonic() + seconds)
            yield time.monotonic() > deadline

    def _not_back(self, names: str) -> TfrigError:
        advice = self.nodes.advice_for_lost_node
        return TfrigError(f"{names} did not come back within {RETURN_SECONDS * self._timeout_scale:.0f} s. {advice}")

    def _send_files(self, client: AgentClient) -> None:
        deliveries = [delivery for delivery in self.nodes.deliveries if client.address.role in delivery.roles]
        if not deliveries:
            return
        self._receiving.add(client)
        try:
            deliver(client, deliveries, self._recorder)
        except TfrigError:
            client.release()
            raise
        finally:
            self._receiving.discard(client)
        if watched := [path for delivery in deliveries for path in delivery.paths if path not in delivery.unwatched]:
            self._fetchers.append(ChangeFetcher(client, self._recorder, watched))

    def _start_own_agent(self, name: str, role: Role, sampler: Sampler) -> AgentClient:
        """Start an agent inside this process, so that the trainer is measured and runs scripts as any node does."""
        agent = Agent(
            sampler,
            self.nodes.trainer_port,
            visible_gpus(),
            echo=False,  # the trainer's output and its script's lines go to the same log
            lease_expires=False,  # it ends with this process
            in_pod=self.nodes.delivers_in_place,
        )
        agent.prepare(preload=False)
        server = AgentServer(agent, "127.0.0.1", 0)
        threading.Thread(target=server.serve_forever, args=(None,), daemon=True).start()
        port = server.server_address[1] - AGENT_PORT_OFFSET
        address = Address(name=name, role=role, host="127.0.0.1", port=port)
        return AgentClient(address, self._recorder)

    def _search(self, role: Role) -> None:
        """Contact each new or lost node of this role, until the directory is closed."""
        while not self._closed:
            for address in self._addresses(role):
                key = (address.host, address.port)
                client = self._clients.get(key)
                if key not in self._clients or (client and client.lost):
                    self._clients[key] = None
                    threading.Thread(target=self._add_node, args=(address,), daemon=True).start()
            time.sleep(SEARCH_SECONDS)

    def _addresses(self, role: Role) -> list[Address]:
        """Return the addresses that the job lists for this role, or those that its service's name has now."""
        if role not in self.nodes.services:
            return [address for address in self.nodes.addresses if address.role == role]
        if not (self.nodes.ps if role == "ps" else self.nodes.workers):
            return []
        try:
            hosts = socket.gethostbyname_ex(self.nodes.services[role])[2]
        except OSError:  # no replica of the service is running
            return []
        return [Address(name="", role=role, host=host, port=GRPC_PORT) for host in hosts]

    def _add_node(self, address: Address) -> None:
        client = None
        try:
            client = self._lease(address if address.name else self._identify(address))
        except (OSError, Unreachable) as error:
            log.debug("The %s at %s is not ready: %s", address.role, address.host, error)
        except TfrigError as error:
            if not self._fatal_error:
                self._fatal_error = error
            return  # it keeps its entry, and so is not tried again
        if client is None:
            del self._clients[address.host, address.port]
        elif self._closed:
            client.release()
        else:
            self._clients[address.host, address.port] = client

    def _identify(self, address: Address) -> Address:
        """Look up a node's name, but only once it answers: a stopped node's address goes to the next that starts."""
        name = read_status(address).name
        is_of_another_service = name and name.rpartition("-")[0] != self.nodes.services[address.role]
        if is_of_another_service or address not in self._addresses(address.role):
            raise Unreachable(f"it is no {address.role}")
        name = name or socket.gethostbyaddr(address.host)[0].partition(".")[0]  # without its domain
        return address.model_copy(update={"name": name})

    def _lease(self, address: Address) -> NodeClient | None:
        """Lease the node. Wait out another run's lease if nobody renews it, and else end this run with an error."""
        if not address.has_agent:
            if self.nodes.deliveries:
                raise TfrigError(
                    f"{address.name} is a plain TensorFlow server, which takes no script. Use `tfrig server`."
                )
            from tfrig_trainer.nodes.preflight import PlainClient  # only such runs pay for importing gRPC

            client = PlainClient(address)
            self._recorder.node(address.name, address.role)
            return client
        idle_seconds = -1.0
        deadline = time.monotonic() + 2 * LEASE_SECONDS
        while time.monotonic() < deadline:
            try:
                node = AgentClient(address, self._recorder)
                if self._peers:  # whoever may run code on a task reaches the trainer through it anyway
                    self._peers.allow(node.allowed_networks)
                self._send_files(node)
                return node
            except Leased as refusal:
                status = read_status(address)
                was_renewed = status.lease_idle_seconds < idle_seconds
                if status.run_id and was_renewed:
                    self._fatal_error = TfrigError(
                        f"{address.name} cannot be used: {refusal}. Wait for that run to end, or stop it."
                    )
                    return None
                idle_seconds = status.lease_idle_seconds
                time.sleep(0.2)
        return None


def guard_trainer(spec: Jobs | None, recorder: Recorder) -> SpecPeers | None:
    """Start the trainer's port guard if this run needs one. Under a cluster spec, return whom it admits."""
    if not spec:
        return None

    def report_refused(peer: IpAddress) -> None:
        recorder.say(
            f"The trainer refused a connection from {peer}, which is not in the spec. If that is one of the tasks, "
            f"write that address in the spec, or start `tfrig server` with --allow {peer}."
        )

    peers = SpecPeers(where.host for tasks in spec.values() for where in tasks.values())
    try:
        start_guard(peers.admits, report_refused)
    except Unavailable as reason:
        exposure = f"anyone who reaches this machine can run code here while the run lasts, and {reason}"
        if os.environ.get("TFRIG_RUNTIME") != "local":
            advice = "To accept that, as behind a firewall, set TFRIG_RUNTIME=local."
            raise TfrigError(f"Without the port guard, {exposure}.", advice=advice) from None
        recorder.say(f"Warning: without the port guard, {exposure}.")
    return peers


def next_gpu_slot(taken: Sequence[int | None]) -> int:
    """Return the lowest free slot. An agent takes slots modulo its number of GPUs, so workers share them evenly."""
    slot = 0
    while slot in taken:
        slot += 1
    return slot


class ServerPool:
    """Fresh TensorFlow servers on the nodes, started ahead of their use where that is possible."""

    def __init__(self, gpus: bool, built_in_model: bool, nodes: Sequence[NodeClient]) -> None:
        """Start a server on each of ``nodes`` now, while the trainer is still importing TensorFlow."""
        self._gpus = gpus
        # Spare threads on a worker's one CPU only take turns with each other. No op of ours blocks, on a worker or
        # on a ps, but one in a user's model might.
        self._worker_threads = 1 if built_in_model else 2
        self._early: dict[NodeClient, tuple[int | None, Future[None]]] = {}
        for node in nodes:
            self._early[node] = self.take(node, [])

    def take(self, node: NodeClient, gpu_slots_in_use: Sequence[int | None]) -> tuple[int | None, Future[None]]:
        """Return the GPU slot of a server on this node that nothing has used yet, and the future of its start."""
        if node in self._early:
            return self._early.pop(node)
        launch = Launch(min_inter_op_threads=1)
        if node.address.role == "worker":
            launch.min_inter_op_threads = self._worker_threads
            launch.keep_compiled = True
            if self._gpus or node.address.has_gpu:
                early_slots = [slot for slot, _ in self._early.values()]
                launch.gpu_slot = next_gpu_slot([*gpu_slots_in_use, *early_slots])
        return launch.gpu_slot, node.launch(launch)
