package integration

import (
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

const discoveryPage = "../docs/discovery.md"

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
	// Over UDP, Consul would give three records at random, and not say that there are more.
	site := replaced(t, recipe(t, discoveryPage, "Consul", "caddyfile", nil), "resolvers 127.0.0.1:8600", "resolvers "+dns)
	wantWholePool(t, replaced(t, site, "resolvers 127.0.0.1:8600", "resolvers "+dns), 100)
}

// clusterDNS is a CoreDNS that answers for one headless Service.
type clusterDNS struct {
	files                  *proxy
	address, service, port string
	serial                 int
}

func startClusterDNS(t *testing.T, service, port string, pods []string) *clusterDNS {
	d := &clusterDNS{files: newProxy(t), address: rig.FreeAddress(), service: service, port: port}
	d.list(pods)
	corefile := d.files.file("Corefile", fmt.Sprintf("cluster.local:%s {\nbind 127.0.0.1\nfile zone {\nreload 100ms\n}\nloadbalance\n}\n", portOf(d.address)))
	cmd := exec.Command(need(t, "coredns"), "-conf", corefile)
	cmd.Dir = d.files.Dir
	coredns, err := rig.Run(cmd, d.address)
	must(t, err)
	t.Cleanup(coredns.Kill)
	return d
}

// list gives the records that Kubernetes has for ready pods. They are numbered by the ends of their addresses.
func (d *clusterDNS) list(pods []string) {
	d.serial++
	zone := fmt.Sprintf("cluster.local. 5 SOA ns.cluster.local. admin.cluster.local. %d 60 60 60 5\n", d.serial)
	zone += fmt.Sprintf("dual.%s 5 A 127.0.1.1\ndual.%[1]s 5 AAAA ::1\n", d.service)
	for _, pod := range pods {
		ip := netip.MustParseAddrPort(pod).Addr()
		zone += fmt.Sprintf("%s 5 A %s\npod-%d.%[1]s 5 A %[2]s\n_http._tcp.%[1]s 5 SRV 0 1 %[4]s pod-%[3]d.%[1]s\n", d.service, ip, ip.As4()[3], d.port)
	}
	must(d.files.t, os.Rename(filepath.Join(d.files.Dir, d.files.file("next", zone)), filepath.Join(d.files.Dir, "zone")))
}

// resolving adds what a pod has from resolv.conf, whose servers Go does ask again over TCP.
// A site that it cannot edit must not run, since that would ask the machine's own resolver.
func (d *clusterDNS) resolving(site string) string {
	t := d.files.t
	site = replaced(t, site, "refresh 5s", "refresh 5s\nresolvers tcp/"+d.address)
	return replaced(t, site, "lb_policy", "transport http {\nresolvers "+d.address+"\n}\nlb_policy")
}

func podAddresses(n int, port string) (pods []string) {
	for i := range n {
		pods = append(pods, fmt.Sprintf("127.0.1.%d:%s", 1+i, port))
	}
	return pods
}

func TestKubernetesRecipeForSessions(t *testing.T) {
	t.Parallel()
	const service = "app.default.svc.cluster.local"
	for _, source := range []string{"a", "srv"} {
		port := portOf(rig.FreeAddress())
		pods, apps := podAddresses(3, port), []*rig.SessionApp{}
		dns := startClusterDNS(t, service+".", port, pods)
		for _, pod := range pods {
			app := rig.NewSessionApp()
			if app.Address, apps = pod, append(apps, app); app.Start() != nil {
				t.Skip("this machine has only one loopback address")
			}
			t.Cleanup(app.Kill)
		}
		site := dns.resolving(recipe(t, discoveryPage, "Pods with sessions", "caddyfile", nil))
		site = strings.NewReplacer("refresh 5s", "refresh 20ms", " 8080", " "+port, "linger 1h", "linger 1h\nhold 500ms", "transport http {", "transport http {\nkeepalive off").Replace(site)
		if source == "srv" {
			site = strings.NewReplacer("a "+service+" "+port, "srv _http._tcp."+service, "versions ipv4", "").Replace(site)
		}
		p := startProxy(t, site)
		its, others := usersOf(pods[0], p.logIn(40))

		// The pod is deleted, and its preStop hook sleeps.
		dns.list(pods[1:])
		eventually(t, "the pod has left DNS", func() bool {
			p.wantLoggedIn(others)
			return len(p.status().Members) == 2
		})
		if source == "a" {
			if newcomers, _ := usersOf(pods[0], p.logIn(30)); newcomers != nil {
				t.Errorf("it has got %d new users", len(newcomers))
			}
			p.wantLoggedIn(its)
			apps[0].Kill()
		}
		p.entrance().want(http.StatusUnauthorized, its, "/me")
		p.wantLoggedIn(others)
	}
}

func TestKubernetesRecipeForCaches(t *testing.T) {
	t.Parallel()
	const service = "cache.default.svc.cluster.local."
	port := portOf(rig.FreeAddress())
	pods := podAddresses(100, port)
	if _, err := startPoolAt(t, pods); err != nil {
		t.Skipf("this machine has only one loopback address: %v", err)
	}
	site := startClusterDNS(t, service, port, pods).resolving(recipe(t, discoveryPage, "Pods with caches", "caddyfile", nil))
	if m := wantWholePool(t, site, 100).status().Members[0]; m.Identity != "pod-1."+service+":"+port {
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
