# shellcheck shell=bash
# How each launcher is started. `use_NAME` sets `here`, the words that start a job on this host, and
# `there`, those that start one on the two hosts if it can. Both take `-n N` next.
# shellcheck disable=SC2034,SC2154 # test.sh sets and reads the variables.

use_taglane() {
    here=("$taglane" run) there=()
}

use_openmpi() {
    here=("$bin"mpirun --allow-run-as-root --oversubscribe --bind-to none)
    # MPI starts sooner if it looks for no devices.
    here+=(--mca pml ob1 --mca btl 'self,vader,tcp' --mca osc sm --mca coll '^ucc')
    # It would give the ranks of a failed job a second between SIGTERM and SIGKILL.
    local agent=(--mca plm_rsh_agent "$scratch/enter") hurry=(--mca odls_base_sigkill_timeout 0)
    if [[ $("$bin"mpirun --version) != *' 4.'* ]]; then
        agent=(--prtemca plm_ssh_agent "$scratch/enter") hurry=()
        orders_with_sessions=(TSSt STt)
    fi
    here+=("${hurry[@]}")
    there=("${here[@]}" "${agent[@]}" --host '192.0.2.1:2,192.0.2.2:2' --map-by ppr:2:node)
}

use_hydra() {
    here=("$bin"mpiexec.hydra -launcher fork -localhost 127.0.0.1)
    there=("$bin"mpiexec.hydra -launcher rsh -launcher-exec "$scratch/enter" -localhost 192.0.2.1
        -hosts '192.0.2.1:2,192.0.2.2:2')
}

use_slurm_pmix() {
    start_slurm
    here=(srun --overcommit --mpi=pmix) there=()
}

use_slurm_pmi2() {
    start_slurm
    here=(srun --overcommit --mpi=pmi2) there=()
}

slurm_is_idle() {
    [[ $(sinfo --noheader --format=%T 2>/dev/null) == idle ]]
}

# Its daemons end with the namespaces.
start_slurm() {
    [[ -z ${SLURM_CONF-} ]] || return 0
    export SLURM_CONF=$scratch/slurm.conf
    # The resolver takes a host whose only address is 127.0.0.1 for one without IPv4.
    ip address add 127.0.0.2/8 dev lo
    mkdir "$scratch/state" "$scratch/spool"
    # It uses no cgroups, but would look for them.
    echo CgroupPlugin=cgroup/v1 >"$scratch/cgroup.conf"
    cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
AuthType=auth/none
CredType=cred/none
SlurmUser=root
ProctrackType=proctrack/pgid
TaskPlugin=task/none
SelectType=select/linear
SlurmdParameters=config_overrides
StateSaveLocation=$scratch/state
SlurmdSpoolDir=$scratch/spool
SlurmctldPidFile=$scratch/slurmctld.pid
SlurmdPidFile=$scratch/slurmd.pid
TmpFS=$scratch
NodeName=localhost NodeAddr=127.0.0.1 CPUs=8
PartitionName=all Nodes=ALL Default=YES
END
    slurmctld -D -c >>"$scratch/slurm.log" 2>&1 &
    slurmd -D >>"$scratch/slurm.log" 2>&1 &
    eventually 60 slurm_is_idle || { cat "$scratch/slurm.log" && exit 1; }
}

# Writes the stand-in for ssh, through which a launcher on host 0 starts its daemons.
write_agent() {
    cat >"$scratch/enter" <<END
#!/bin/sh
[ "\$1" = 192.0.2.1 ] && holder=${holders[0]} || holder=${holders[1]}
shift
exec nsenter --target \$holder --net --uts --ipc --mount sh -c "\$*"
END
    chmod +x "$scratch/enter"
}
