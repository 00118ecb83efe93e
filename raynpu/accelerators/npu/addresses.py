"""Checks the syntax of the addresses in rank tables and hccn.conf. Nothing here contacts them."""

import ipaddress


def is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


def is_netmask(text: str) -> bool:
    try:
        return str(ipaddress.IPv4Network(f"0.0.0.0/{text}").netmask) == text
    except ValueError:
        return False
