ARG BASE
FROM ${BASE}
# As in NVIDIA's CUDA images. Where their runtime acts on this, a pod gets every GPU of the node.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["sh", "-c", "trap exit TERM; sleep infinity & wait"]
