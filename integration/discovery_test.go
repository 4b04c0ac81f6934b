package integration

import (
	"fmt"
	"net"
	"net/http"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

const fleetPage = "../docs/fleet.md"

func portOf(address string) string {
	_, port, _ := net.SplitHostPort(address)
	return port
}

// wantWholePool checks that a Caddy sees every member at each of many refreshes, and places keys alike throughout.
func wantWholePool(t *testing.T, site string, members int) *proxy {
	t.Helper()
	p := startProxy(t, strings.Replace(site, "refresh 5s", "refresh 20ms", 1))
	eventually(t, "the pool is whole", func() bool { return p.get("/").Status == http.StatusOK && len(p.status().Members) == members })
	// A fresh Caddy has no slow start behind it.
	p.Stop()
	p.start(strings.Replace(site, "refresh 5s", "refresh 20ms", 1))
	for i := range 300 {
		path := fmt.Sprint("/", i)
		if first, again := p.where(path), p.where(path); first != again {
			t.Fatalf("%s went to %s and then to %s", path, first, again)
		}
	}
	if status := p.status(); len(status.Members) != members || status.Warnings != nil || len(p.logged("ring changed")) > 0 {
		t.Errorf("%d members, with %q and %d changes", len(status.Members), status.Warnings, len(p.logged("ring changed")))
	}
	return p
}

func TestConsulRecipe(t *testing.T) {
	t.Parallel()
	program, files, dns := need(t, "consul"), newProxy(t), rig.FreeAddress()
	var services []string
	for i, address := range startPool(t, 100).addresses {
		services = append(services, fmt.Sprintf(`{"id": "cache-%d", "name": "cache", "address": "127.0.0.1", "port": %s}`, i, portOf(address)))
	}
	config := files.file("consul.json", fmt.Sprintf(`{"bind_addr": "127.0.0.1", "client_addr": "127.0.0.1", "disable_update_check": true, "log_level": "warn",
		"ports": {"dns": %s, "server": %s, "serf_lan": %s, "serf_wan": -1, "http": -1, "grpc": -1}, "services": [%s]}`,
		portOf(dns), portOf(rig.FreeAddress()), portOf(rig.FreeAddress()), strings.Join(services, ",")))
	consul, err := rig.Run(exec.Command(program, "agent", "-dev", "-config-file", filepath.Join(files.Dir, config)), dns)
	must(t, err)
	t.Cleanup(consul.Kill)
	site := strings.ReplaceAll(recipe(t, fleetPage, "Consul", "caddyfile", nil), "127.0.0.1:8600", dns)
	wantWholePool(t, site, 100)

	overUDP := startProxy(t, strings.NewReplacer("tcp/", "", "refresh 5s", "refresh 20ms").Replace(site))
	eventually(t, "truncated answers are warned of", func() bool {
		overUDP.get("/")
		return overUDP.status().Warnings != nil
	})
	overUDP.awaitWarning("the pool changes at nearly every refresh", "resolvers tcp/")
}

func TestKubernetesRecipe(t *testing.T) {
	t.Parallel()
	program, files, dns := need(t, "coredns"), newProxy(t), rig.FreeAddress()
	const service = "cache.default.svc.cluster.local."
	port, zone := portOf(rig.FreeAddress()), "cluster.local. 5 SOA ns.cluster.local. admin.cluster.local. 1 60 60 60 5\n"
	var pods []string
	for i := range 100 {
		ip, pod := fmt.Sprint("127.0.1.", 1+i), fmt.Sprintf("cache-%d.%s", i, service)
		zone += fmt.Sprintf("%s 5 A %s\n%s 5 A %[2]s\n_http._tcp.%[1]s 5 SRV 0 1 %[4]s %[3]s\n", service, ip, pod, port)
		zone += fmt.Sprintf("dual.%s 5 A %s\ndual.%[1]s 5 AAAA ::1\n", service, "127.0.1.1")
		pods = append(pods, ip+":"+port)
	}
	if _, err := startPoolAt(t, pods); err != nil {
		t.Skipf("this machine has only one loopback address: %v", err)
	}
	cmd := exec.Command(program, "-conf", files.file("Corefile", fmt.Sprintf("cluster.local:%s {\nbind 127.0.0.1\nfile %s\nloadbalance\n}\n", portOf(dns), files.file("zone", zone))))
	cmd.Dir = files.Dir
	coredns, err := rig.Run(cmd, dns)
	must(t, err)
	t.Cleanup(coredns.Kill)

	// In a pod these come from resolv.conf, whose servers Go does ask again over TCP.
	site := strings.NewReplacer("refresh 5s", "refresh 5s\nresolvers tcp/"+dns, "lb_retries", "transport http {\nresolvers "+dns+"\n}\nlb_retries").
		Replace(recipe(t, fleetPage, "Kubernetes", "caddyfile", nil))
	if m := wantWholePool(t, site, 100).status().Members[0]; m.Identity != "cache-0."+service+":"+port {
		t.Errorf("%+v", m)
	}
	byAddress := func(name, options string) string {
		return strings.NewReplacer("srv _http._tcp."+strings.TrimSuffix(service, "."), "a "+name+" "+port, "grace_period 1m", options).Replace(site)
	}
	wantWholePool(t, byAddress(service, ""), 100)
	for options, members := range map[string]int{"": 2, "versions ipv4": 1} {
		p := startProxy(t, byAddress("dual."+service, options))
		if p.where("/"); len(p.status().Members) != members {
			t.Errorf("with %q a dual-stack pod is %+v", options, p.status().Members)
		}
	}
}
