# The image for `mountlet driver`:
#   podman build -t registry.example/mountlet:0.1 .
FROM docker.io/library/rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --bin mountlet

# The driver runs no other program, and needs only libc and libgcc.
FROM gcr.io/distroless/cc-debian12
COPY --from=build /source/target/release/mountlet /usr/local/bin/mountlet
ENTRYPOINT ["mountlet"]
CMD ["driver"]
