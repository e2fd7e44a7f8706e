# Serves folders of the SFTP server that the ConfigMap mountlet-system/sshfs names.
apiVersion: mountlet.dev/v1alpha1
kind: Mounter
metadata:
  name: sshfs
spec:
  image: localhost/mountlet-sshfs:1
  namespaces: [default]
  healing: Transparent
  writesStoredBy: Fsync
  # Without `reconnect`, sshfs ends with its connection, and mountlet heals the volume.
  command:
  - sshfs
  - -f
  - $(user)@$(HOST):$(ROOT)/$(path)
  - $(MOUNT_POINT)
  - -oPort=$(PORT),BatchMode=yes,ConnectTimeout=15,ServerAliveInterval=15
  - -oIdentityFile=$(SECRETS_DIR)/ssh-privatekey,IdentitiesOnly=yes
  - -oUserKnownHostsFile=/settings/known_hosts,StrictHostKeyChecking=yes
  parameters:
  - {name: user, pattern: "[a-z_][a-z0-9_-]*"}
  - name: path
    pattern: "([A-Za-z0-9_][A-Za-z0-9_.-]*(/[A-Za-z0-9_][A-Za-z0-9_.-]*)*)?"
    default: ""
  env:
  - {name: HOST, valueFrom: {configMapKeyRef: {name: sshfs, key: host}}}
  - {name: PORT, valueFrom: {configMapKeyRef: {name: sshfs, key: port}}}
  - {name: ROOT, valueFrom: {configMapKeyRef: {name: sshfs, key: root}}}
  hostNetwork: true
  volumeMounts:
  - {name: settings, mountPath: /settings}
  volumes:
  - {name: settings, configMap: {name: sshfs}}
