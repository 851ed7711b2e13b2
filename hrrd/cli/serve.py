"""hrrd serve"""

from __future__ import annotations

import argparse
import logging

from hrrd.cli.arguments import add_options, given
from hrrd.cli.logs import log_to_stderr
from hrrd.config import options
from hrrd.config.doubts import doubts_about
from hrrd.config.settings import DEFAULT_FILE, Settings, load_settings

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Each flag is also a key in the file (max_size) and a variable (HRRD_MAX_SIZE); flags beat variables, which "
        "beat the file. SIGHUP reloads, SIGUSR1 pauses and SIGUSR2 resumes."
    )
    parser.add_argument("--config", metavar="FILE", help=f"a TOML file ({DEFAULT_FILE}, if there is one)")
    parser.add_argument("--check-config", action="store_true", help="check the settings, and exit")
    add_options(parser, "the service", options.SERVICE)
    title = "which processes, with their descendants (GPU users, and those that stay busy)"
    add_options(parser, title, (options.PIDS, *options.MATCHERS))
    add_options(parser, "what is recorded", (*options.CAPTURE, *options.RECORDING))
    add_options(parser, "budgets of the archive (each may be 'none')", options.RETENTION)
    add_options(parser, "budgets of the daemon", options.BUDGETS)
    add_options(parser, "sending profiles to a store", options.SERVICE_PUSH)


def run(args: argparse.Namespace) -> int:
    from hrrd.daemon.main import check_settings, serve  # which --help has no need of

    log_to_stderr(without_repeats=True)

    def load() -> Settings:
        settings = load_settings(args.config, given(args, options.SERVE))
        for doubt in doubts_about(settings):
            log.warning("%s", doubt, extra={"always": True})
        return settings

    if args.check_config:
        check_settings(load())
        print("The settings are valid.")
    else:
        serve(load)
    return 0
