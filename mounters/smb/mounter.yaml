# Serves shares of the SMB server that the ConfigMap mountlet-system/smb names.
apiVersion: mountlet.dev/v1alpha1
kind: Mounter
metadata:
  name: smb
spec:
  image: localhost/mountlet-smb:1
  namespaces: [default]
  mode: Privileged
  command:
  - sh
  - -ec
  - |
    source=//$SERVER/$1${2:+/${2%/}} uid=$3 gid=$4
    # Prints a key of the Secret without a BOM, empty lines, and blanks or a CR around its lines.
    secret() {
      [ ! -e "$SECRETS_DIR/$1" ] ||
        sed "s/^$(printf '\357\273\277')//; s/^\s*//; s/\s*$//; /^$/d" "$SECRETS_DIR/$1"
    }
    for key in username password; do
      [ -n "$(secret $key)" ] || { echo "$key in the volume's Secret is missing"; exit 1; }
    done
    # mount.cifs would take what follows a comma in a name for further options.
    case $(secret username)$(secret domain) in
    *,*) echo "username or domain in the volume's Secret has a comma"; exit 1 ;;
    esac
    # It escapes those of a password, but SELinux and Smack look for their options first.
    if secret password | grep -qE ',((fs|def|root)?context=|seclabel|smackfs)'; then
      echo "password in the volume's Secret would pass for a mount option; choose another"; exit 1
    fi
    [ "$FS_GROUP" = 0 ] || gid=${gid:-$FS_GROUP}
    # The server checks what the login may do. A connection of its own keeps one volume's login from another.
    options=noperm,nosharesock,${uid:+uid=$uid,}${gid:+gid=$gid,}${OPTIONS:+$OPTIONS,}nosuid,nodev
    for key in username password domain; do secret $key | sed -n "1s/^/$key=/p" | grep . || :; done |
      mount -t cifs -o "$options,credentials=/dev/stdin" "$source" "$MOUNT_POINT"
  - smb
  - $(share)
  - $(path)
  - $(uid)
  - $(gid)
  parameters:
  - {name: share, pattern: '\w[\w .+@&()#!$-]*'}
  - name: path
    pattern: '(\.?[\w(\[@#+!][\w .=+@&()\[\]''’~#%!–-]*/?)*'
    default: ""
  - {name: uid, pattern: "(0|[1-9][0-9]{0,9})?", default: ""}
  - {name: gid, pattern: "(0|[1-9][0-9]{0,9})?", default: ""}
  env:
  - {name: SERVER, valueFrom: {configMapKeyRef: {name: smb, key: server}}}
  - {name: OPTIONS, valueFrom: {configMapKeyRef: {name: smb, key: options, optional: true}}}
  hostNetwork: true
