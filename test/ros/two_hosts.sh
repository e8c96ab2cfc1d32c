# Usage: two_hosts.sh PYTHON, in a new network namespace. The link goes down when stdin closes.
set -eu
export PYTHON=$1
configure_host() {
    ip link set lo up
    ip address add "$2/24" dev "$1"
    ip link set dev "$1" up
    mount -t tmpfs tmpfs /dev/shm
}
run_node() { "$PYTHON" -m "uncertainty_perception.ros.$1" --ros-args --disable-external-lib-logs; }
export -f configure_host run_node

ip link add name robot type veth peer name desk
unshare --net --mount bash -c '
    until ip link show dev desk &>/dev/null; do sleep 0.1; done
    configure_host desk 192.0.2.2
    until ip link show dev desk | grep -q LOWER_UP; do sleep 0.1; done
    run_node monitor_node' &
while [ "$(readlink /proc/$!/ns/net)" = "$(readlink /proc/$$/ns/net)" ]; do sleep 0.1; done
ip link set dev desk netns $!
configure_host robot 192.0.2.1
until ip link show robot | grep -q LOWER_UP; do sleep 0.1; done
run_node replay_node &
run_node perception_node &
cat
ip link set robot down
wait
