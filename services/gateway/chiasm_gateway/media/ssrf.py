"""Guards against server-side request forgery (SSRF): by default, media is fetched from public addresses only."""

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

_NAT64 = ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ip_network("2000::/3")
# These are not public, although some versions of Python say that they are. The last one looks public, but a cloud
# provider serves its internal services there.
_SPECIAL = [ip_network(network) for network in ("192.0.0.0/24", "192.88.99.0/24", "3fff::/20", "168.63.129.16/32")]


def is_public(text: str) -> bool:
    """Returns whether an IP address is public. An IPv6 address that embeds an IPv4 address is judged by that one."""
    address = ip_address(text.partition("%")[0])
    if isinstance(address, IPv6Address):
        if (embedded := _embedded_ipv4(address)) is not None:
            address = embedded
        elif address not in _GLOBAL_UNICAST:
            return False
    return address.is_global and not address.is_multicast and not any(address in network for network in _SPECIAL)


def _embedded_ipv4(address: IPv6Address) -> IPv4Address | None:
    if address in _NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour
