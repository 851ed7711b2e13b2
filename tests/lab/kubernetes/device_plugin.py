"""Offers a render node to the kubelet, as a vendor's plugin does. It runs on the node: device_plugin.py RESOURCE PATH

The messages are those of the kubelet's deviceplugin/v1beta1 API.
"""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

FOLDER = "unix:///var/lib/kubelet/device-plugins"


def field(number, *parts):
    """A string or a message, of under 128 bytes."""
    body = b"".join(parts)
    return bytes([number << 3 | 2, len(body)]) + body


def list_and_watch(request, context):
    yield field(1, field(1, b"card"), field(2, b"Healthy"))
    threading.Event().wait()


def main(resource, node):
    allocation = field(1, field(3, field(1, node), field(2, node), field(3, b"rw")))
    methods = {
        "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda *_: b""),
        "ListAndWatch": grpc.unary_stream_rpc_method_handler(list_and_watch),
        "Allocate": grpc.unary_unary_rpc_method_handler(lambda *_: allocation),
    }
    server = grpc.server(ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)])
    server.add_insecure_port(f"{FOLDER}/lab.sock")
    server.start()
    register = grpc.insecure_channel(f"{FOLDER}/kubelet.sock").unary_unary("/v1beta1.Registration/Register")
    register(field(1, b"v1beta1") + field(2, b"lab.sock") + field(3, resource), wait_for_ready=True)
    server.wait_for_termination()


if __name__ == "__main__":
    main(*(argument.encode() for argument in sys.argv[1:]))
