#!/bin/sh
# Installs or upgrades underrun on this machine, as root, from the checkout that holds this file.
# Settings and tokens that exist are kept. It starts nothing.
#
#   UNDERRUN_CONTROL_TOKEN, UNDERRUN_READ_TOKEN   the cluster's tokens (default: new ones)
#   UNDERRUN_PYTHON                               Python 3.10 or newer (default: /usr/bin/python3)
set -eu
umask 022
here=$(cd "$(dirname "$0")" && pwd)

if [ "$(id -u)" != 0 ]; then
    echo "This writes to /opt and /etc. Run it as root." >&2
    exit 2
fi

python=${UNDERRUN_PYTHON:-/usr/bin/python3}
# The unit hides the homes, so a Python there would install and then never start.
usable='import os, sys, ensurepip
sys.exit(sys.version_info < (3, 10) or os.path.realpath(sys.base_prefix).startswith(("/home/", "/root/")))'
if ! "$python" -c "$usable" 2> /dev/null; then
    echo "$python will not do. Set UNDERRUN_PYTHON to a Python 3.10 or newer that has venv" \
        "(Debian's python3-venv), outside /home and /root." >&2
    exit 2
fi

keep_token() {
    [ -e "/etc/underrun/$1" ] && return
    token=${2:-$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')}
    printf '%s\n' "$token" | install -m 640 -g underrun /dev/stdin "/etc/underrun/$1"
}

"$python" -m venv /opt/underrun
/opt/underrun/bin/pip install --quiet "$here/.."
ln -sf /opt/underrun/bin/underrun /usr/local/bin/underrun
# By renaming, since Slurm drains a node whose prolog is missing even for a moment.
for script in prolog epilog task-prolog; do
    install -D -m 755 "$here/../deploy/slurm/$script" /opt/underrun/slurm/.new
    mv /opt/underrun/slurm/.new /opt/underrun/slurm/$script
done

install -D -m 644 "$here/sysusers.conf" /etc/sysusers.d/underrun.conf
systemd-sysusers /etc/sysusers.d/underrun.conf
install -m 644 -t /etc/systemd/system "$here"/*.service

install -d /etc/underrun
for settings in underrun.yaml gateway.yaml; do
    [ -e /etc/underrun/$settings ] || install -m 644 "$here/$settings" /etc/underrun
done
keep_token control.token "${UNDERRUN_CONTROL_TOKEN:-}"
keep_token read.token "${UNDERRUN_READ_TOKEN:-}"

/opt/underrun/bin/underrun serve --config /etc/underrun/underrun.yaml --check
echo "To start it: systemctl daemon-reload && systemctl enable underrun && systemctl restart underrun"
