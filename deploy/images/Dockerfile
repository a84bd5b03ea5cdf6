# `./dev image VARIANT` fills the build context and builds this. There is no shell in the image.
FROM scratch

# From the layer that changes least to the one that changes most.
COPY system/ /
COPY cuda/ /
COPY rondo/ /

ARG VERSION
ARG VARIANT
ARG ARCHS
ARG REVISION
ARG CREATED
LABEL org.opencontainers.image.title="Rondo" \
      org.opencontainers.image.description="A gRPC server for recurrent networks" \
      org.opencontainers.image.licenses="Apache-2.0" \
      org.opencontainers.image.version="${VERSION}" \
      org.opencontainers.image.revision="${REVISION}" \
      org.opencontainers.image.created="${CREATED}" \
      rondo.variant="${VARIANT}" \
      rondo.archs="${ARCHS}"

# The libraries' path lists where container runtimes mount NVIDIA's driver.
ENV PATH=/opt/rondo/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/lib/x86_64-linux-gnu \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 65532:65532
# HTTP is off until --http-listen=[::]:8000 is given.
EXPOSE 50051 8000 9464
# [::] is every address, of IPv4 too, and works on a host without IPv6.
# A flag that is given again replaces these.
ENTRYPOINT ["rondo-server", "--models=/models", "--listen=[::]:50051", "--metrics-listen=[::]:9464"]
