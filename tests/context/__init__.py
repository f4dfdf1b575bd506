"""The starter's context, with the real packages that carry one."""
