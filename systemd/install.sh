#!/bin/sh
# Installs or upgrades underrun on this machine, as root, from the checkout that holds this file.
# It starts nothing. It keeps the settings, and whatever these variables do not replace:
#
#   UNDERRUN_CONTROL_TOKEN, UNDERRUN_READ_TOKEN   the cluster's tokens (at first: new ones)
#   UNDERRUN_PYTHON                               Python 3.10 or newer (at first: /usr/bin/python3)
set -eu
umask 022
here=$(cd "$(dirname "$0")" && pwd)

if [ "$(id -u)" != 0 ]; then
    echo "This writes to /opt and /etc. Run it as root." >&2
    exit 2
fi

installed=$(readlink -e /opt/underrun/bin/python || true)
python=${UNDERRUN_PYTHON:-${installed:-/usr/bin/python3}}
# The unit hides the homes, so a Python there would install and then never start.
usable='import os, sys, ensurepip
sys.exit(sys.version_info < (3, 10) or os.path.realpath(sys.base_prefix).startswith(("/home/", "/root/")))'
if ! "$python" -c "$usable" 2> /dev/null; then
    echo "$python will not do. Set UNDERRUN_PYTHON to a Python 3.10 or newer that has venv" \
        "(Debian's python3-venv), outside /home and /root." >&2
    exit 2
fi

check_token() {
    # A wrong token must be refused before it replaces one that works.
    [ "$(printf %s "$2" | LC_ALL=C tr -d '!-~' | wc -c)" = 0 ] && [ ${#2} -lt 4096 ] && return
    echo "$1 holds spaces, a line break or more than ASCII, or is too long. Nothing was changed." \
        "Set it to the token alone, such as the output of: openssl rand -hex 24" >&2
    exit 2
}

install_token() {
    file=/etc/underrun/$1 variable=$2 token=$3
    if [ -e "$file" ] && { [ -z "$token" ] || [ "$token" = "$(cat "$file")" ]; }; then
        echo "Kept $file."
        return
    elif [ -e "$file" ]; then
        news="Replaced $file with $variable. A running daemon or gateway needs a reload to use it."
    elif [ -n "$token" ]; then
        news="Wrote $variable to $file."
    else
        token=$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')
        news="Made up $file, as $variable is not set. The machines of a cluster must share one."
    fi
    printf '%s\n' "$token" | install -m 640 -g underrun /dev/stdin "$file.new"
    mv "$file.new" "$file"
    echo "$news"
}

check_token UNDERRUN_CONTROL_TOKEN "${UNDERRUN_CONTROL_TOKEN:-}"
check_token UNDERRUN_READ_TOKEN "${UNDERRUN_READ_TOKEN:-}"

# venv keeps the links to an earlier Python. Its --clear would remove Slurm's scripts too.
python=$("$python" -c 'import os, sys; print(os.path.realpath(sys.executable))')
[ "$python" = "$installed" ] || rm -f /opt/underrun/bin/python*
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
install -D -m 644 "$here/tmpfiles.conf" /etc/tmpfiles.d/underrun.conf
systemd-tmpfiles --create /etc/tmpfiles.d/underrun.conf
install -m 644 -t /etc/systemd/system "$here"/*.service

install -d /etc/underrun
for settings in underrun.yaml gateway.yaml; do
    [ -e /etc/underrun/$settings ] || install -m 644 "$here/$settings" /etc/underrun
done
install_token control.token UNDERRUN_CONTROL_TOKEN "${UNDERRUN_CONTROL_TOKEN:-}"
install_token read.token UNDERRUN_READ_TOKEN "${UNDERRUN_READ_TOKEN:-}"

/opt/underrun/bin/underrun serve --config /etc/underrun/underrun.yaml --check
echo "To start it: systemctl daemon-reload && systemctl enable underrun && systemctl restart underrun"
