# shellcheck shell=bash
# Gives the cluster a cgroup tree of its own, on cgroup v1 or v2.

V2_CONTROLLERS=(cpu cpuset memory pids)

cgroup_version() { [[ $(stat -fc %T /sys/fs/cgroup) == cgroup2fs ]] && echo 2 || echo 1; }

# Each v1 hierarchy as "its name, this process's folder in it".
v1_hierarchies() {
  awk -F: '$2 != "" { sub("name=", "", $2); print $2, "/sys/fs/cgroup/" $2 $3 }' /proc/self/cgroup
}

check_cgroups() {
  local controller
  if (($(cgroup_version) == 1)); then
    [[ -w /sys/fs/cgroup/memory ]] || cannot_host "its cgroups are missing or read-only"
    return
  fi
  [[ -w /sys/fs/cgroup/cgroup.subtree_control ]] || cannot_host "its cgroups are read-only"
  for controller in "${V2_CONTROLLERS[@]}"; do
    grep -qw "$controller" /sys/fs/cgroup/cgroup.controllers || cannot_host "it lacks the $controller cgroup controller"
  done
  echo "${V2_CONTROLLERS[@]/#/+}" 2>/dev/null >/sys/fs/cgroup/cgroup.subtree_control ||
    cannot_host "its top cgroup cannot hand controllers down (is this a container?)"
}

enter_cgroup() {
  echo "$1" >>"$STATE/cgroups"
  echo 0 >"$1/cgroup.procs"
}

enter_new_cgroups() {
  local leaf=cardinal-$CARDINAL_CLUSTER-$$ name dir file
  if (($(cgroup_version) == 2)); then
    # A v2 group that holds processes cannot hand controllers down, so ours hangs from the root.
    mkdir "/sys/fs/cgroup/$leaf" && enter_cgroup "/sys/fs/cgroup/$leaf"
    return
  fi
  while read -r name dir; do
    mkdir "$dir/$leaf"
    [[ $name != cpuset ]] || for file in cpus mems; do cat "$dir/cpuset.$file" >"$dir/$leaf/cpuset.$file"; done
    enter_cgroup "$dir/$leaf"
  done <<<"$(v1_hierarchies)"
}

# For the same reason, the cluster's own processes move into a leaf. This runs outside the
# namespaces, as `unshare` itself is not visible inside them.
vacate_v2_root() {
  local dir pid
  dir=$(<"$STATE/cgroups")
  mkdir -p "$dir/init"
  for pid in $(<"$dir/cgroup.procs"); do echo "$pid" >"$dir/init/cgroup.procs" || :; done
  echo "${V2_CONTROLLERS[@]/#/+}" >"$dir/cgroup.subtree_control"
}

# Inside the cgroup namespace: shows the cluster's own tree as the whole of it.
mount_cgroups() {
  local version=$1 name
  if ((version == 2)); then
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    await grep -qw memory /sys/fs/cgroup/cgroup.subtree_control
    return
  fi
  mount -t tmpfs cgroup /sys/fs/cgroup
  for name in $(v1_hierarchies | cut -d' ' -f1); do
    mkdir "/sys/fs/cgroup/$name"
    mount -t cgroup -o "${name/#systemd/none,name=systemd}" cgroup "/sys/fs/cgroup/$name"
  done
}

remove_cgroups() {
  local dir
  while read -r dir; do
    [[ ! -d $dir ]] || await find "$dir" -depth -type d -delete
  done <"$STATE/cgroups"
}
