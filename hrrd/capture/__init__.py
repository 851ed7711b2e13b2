"""The life of captured processes: attach, drain, account, write, detach."""
