# One container mounts, and another sees the mount arrive, but only where it asked to.
apiVersion: v1
kind: Pod
metadata:
  name: propagation
  # The sidecar unmounts before it ends, so Kubernetes would lose nothing either.
  annotations: {mountlet.dev/ignore: bidirectional-emptydir}
spec:
  restartPolicy: Never
  initContainers:
  - name: mounter
    image: localhost/busybox:test
    restartPolicy: Always
    securityContext: {privileged: true}
    command:
    - sh
    - -c
    - |
      trap 'umount /shared/disk; exit' TERM
      until [ -e /shared/ready ]; do sleep 0.01; done
      mkdir /shared/disk && mount -t tmpfs disk /shared/disk && touch /shared/disk/hello
      sleep 600 & wait
    volumeMounts:
    - {name: shared, mountPath: /shared, mountPropagation: Bidirectional}
  containers:
  - name: app
    image: localhost/busybox:test
    command:
    - sh
    - -c
    - |
      touch /follows/ready
      until [ -e /follows/disk/hello ]; do sleep 0.01; done
      echo "HostToContainer sees: $(ls /follows/disk)"
      echo "None sees: $(ls /private/disk | grep . || echo nothing)"
    volumeMounts:
    - {name: shared, mountPath: /follows, mountPropagation: HostToContainer}
    - {name: shared, mountPath: /private}
  volumes:
  - {name: shared, emptyDir: {}}
