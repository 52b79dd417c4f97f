#!/bin/sh
# Runs `two_hosts.sh MPIEXEC COMMAND...` as two ranks on hosts that are network namespaces, joined
# by a virtual cable, and prints the bytes that it carried. Start it under `unshare -r -n -m`.
set -e
if [ "$1" = -x ]; then  # mpiexec calls this in place of ssh: -x HOST COMMAND...
    host=$2 && shift 2
    exec ip netns exec "$host" unshare --uts sh -c "hostname $host && exec $*"
fi
mount -t tmpfs none /run
for host in 10.77.0.1 10.77.0.2; do ip netns add $host; done
ip link add cable netns 10.77.0.1 type veth peer name cable netns 10.77.0.2
for host in 10.77.0.1 10.77.0.2; do
    ip -n $host address add $host/24 dev cable
    ip -n $host link set cable up
    ip -n $host link set lo up
done
for host in 10.77.0.1 10.77.0.2; do
    until ip -n $host link show cable | grep -q "state UP"; do sleep 0.1; done
done
mpiexec=$1 && shift
export UCX_TLS=tcp UCX_NET_DEVICES=cable FI_PROVIDER=tcp
ip netns exec 10.77.0.1 "$mpiexec" -launcher ssh -launcher-exec "$0" -iface cable \
    -hosts 10.77.0.1,10.77.0.2 -n 2 "$@"
echo "carried $(ip netns exec 10.77.0.2 cat /sys/class/net/cable/statistics/rx_bytes)"
