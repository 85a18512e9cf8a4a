import trustme

from chiasm.net.tls import PEER_NAME


def save_identity(folder, authority=None):
    authority = authority or trustme.CA()
    folder.mkdir(exist_ok=True)
    certificate = authority.issue_cert(PEER_NAME)
    authority.cert_pem.write_to_path(folder / "ca.crt")
    certificate.private_key_pem.write_to_path(folder / "tls.key")
    certificate.cert_chain_pems[0].write_to_path(folder / "tls.crt")
    return folder
