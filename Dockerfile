# Builds the same image as `make image`.
FROM rust:1.100-bookworm AS build
WORKDIR /src
COPY . .
RUN scripts/build --profile dist && scripts/image --rootfs /rootfs target/dist/cardinal

FROM scratch
COPY --from=build /rootfs /
USER 65532:65532
ENV PATH=/usr/local/bin
ENTRYPOINT ["/usr/local/bin/cardinal"]
