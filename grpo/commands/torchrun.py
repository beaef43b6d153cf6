"""Is the torchrun of launch/torchrun.sh, and takes torchrun's arguments.

It ends with the script that has started it, and prints no traceback. On one node it listens only on loopback.
"""

import os
import socket
import sys

from grpo.supervisor.process import PARENT, end_with_the_parent

_HOW_TO_MEET = (
    "Start the script on each of GRPO_NODES nodes, each with its own GRPO_NODE_RANK, "
    "and give them a GRPO_MASTER that is free on node 0 and that all can reach."
)


def main(arguments: list[str]) -> int:
    end_with_the_parent()
    os.environ[PARENT] = str(os.getpid())  # for the ranks
    from torch import distributed
    from torch.distributed import run
    from torch.distributed.elastic.agent.server.api import SimpleElasticAgent
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    # Rank 0 waits for the others to leave. torchrun's own barrier would then wait 5 minutes for a node that is cut off,
    # and end in a traceback whenever node 0 skips it, as after a stop. No option turns it off.
    SimpleElasticAgent._exit_barrier = lambda _: None  # type: ignore[method-assign]
    if "--master-addr" not in arguments:
        # torchrun's own store would listen on every interface. It shares one that is open on its port already.
        listener = socket.create_server(("127.0.0.1", 0))
        host, port = listener.getsockname()
        store = distributed.TCPStore(  # type: ignore[attr-defined]
            host, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
        )
        arguments = ["--master-addr", host, "--master-port", str(store.port), *arguments]
    try:
        run.main(arguments)
    except ChildFailedError as error:  # even an orderly stop is one, and the run has said why it ended
        first_rank = error.failures[min(error.failures)]
        return max(first_rank.exitcode, 1)
    except distributed.DistError as error:
        cause = str(error).partition("\n")[0]
        print(f"Error: The learner's nodes did not meet: {cause}\n{_HOW_TO_MEET}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
