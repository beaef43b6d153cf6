"""Is the torchrun of launch/torchrun.sh, and takes torchrun's arguments.

It ends with the script that has started it, and prints no traceback. On one node it listens only on loopback.
"""

import os
import socket
import sys

from grpo.supervisor.process import PARENT, end_with_the_parent


def main(arguments: list[str]) -> int:
    end_with_the_parent()
    os.environ[PARENT] = str(os.getpid())  # for the ranks
    from torch import distributed
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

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
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
