//go:build unix

package integration

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"math/big"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

// relay passes connections on to an address that can change, and delays what it carries.
type relay struct {
	address string
	target  atomic.Pointer[string]
}

func startRelay(t *testing.T, address, target string, delay time.Duration) *relay {
	listener, err := net.Listen("tcp", address)
	must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	r := &relay{address: listener.Addr().String()}
	r.target.Store(&target)
	go func() {
		for near, err := listener.Accept(); err == nil; near, err = listener.Accept() {
			if far, err := net.Dial("tcp", *r.target.Load()); err != nil {
				_ = near.Close()
			} else {
				go carry(near, far, delay)
				go carry(far, near, delay)
			}
		}
	}()
	return r
}

func carry(to io.WriteCloser, from io.Reader, delay time.Duration) {
	type packet struct {
		due  time.Time
		data []byte
	}
	underWay := make(chan packet, 4096)
	defer close(underWay)
	go func() {
		for p := range underWay {
			time.Sleep(time.Until(p.due))
			_, _ = to.Write(p.data)
		}
		_ = to.Close()
	}()
	for buffer := make([]byte, 32<<10); ; {
		n, err := from.Read(buffer)
		if underWay <- (packet{time.Now().Add(delay), slices.Clone(buffer[:n])}); err != nil {
			return
		}
	}
}

func (s *store) via(r *relay) *store {
	s.link = strings.Replace(s.URL(), s.Address, r.address, 1)
	return s
}

func hostAndPort(address string) []string { return strings.Split(address, ":") }

// quickSync spares a test the five seconds that a primary waits for further replicas.
const quickSync = "repl-diskless-sync-delay 0"

func (s *store) startReplica() *store {
	replica := newStore(s.t).start(quickSync, "replicaof "+strings.Join(hostAndPort(s.Address), " "))
	replica.awaitInfo("master_link_status:up")
	return replica
}

func (s *store) awaitInfo(part string) {
	s.t.Helper()
	eventually(s.t, "the server has "+part, func() bool { return strings.Contains(s.do("INFO"), part) })
}

// restrict adds the user that the manual describes, and returns the part of a URL that names it.
func restrict(servers ...*store) string {
	for _, s := range servers {
		s.do(strings.Fields(recipe(s.t, redisPage, "Permissions", "redis", nil))...)
	}
	return "ring:PASSWORD@"
}

// restrictSentinels does the same for Sentinels, and returns the end of the URL.
func restrictSentinels(sentinels ...*store) string {
	for _, s := range sentinels {
		s.do(strings.Fields(recipe(s.t, redisPage, "On each Sentinel", "redis", nil))...)
		s.do("SENTINEL", "FLUSHCONFIG")
	}
	return "?sentinel_username=watcher&sentinel_password=SENTINEL_PASSWORD"
}

// liveThrough has users log in on a fleet before, during and after an event, and checks that no Caddy loses any.
// The app replaces a cookie that it does not know. before may be nil.
func liveThrough(s *store, before, event func()) fleet {
	t := s.t
	apps := startSessionApps(t, 4)
	site := sessionRing("cookie connect.sid", apps.addresses, "hold 1m", "")
	f := startFleet(s, site)
	visitors := f[0].logIn(20)
	f[0].ring("drain", apps.addresses[0])
	f.await("the drain is known", func(status report.Status) bool { return len(status.Drains) == 1 })
	if before != nil {
		before()
	}
	visitors = append(visitors, f[0].logIn(20)...)
	f[0].ring("undrain", apps.addresses[0])
	f[0].ring("drain", apps.addresses[1])
	rightDrain := func(status report.Status) bool { return slices.Equal(status.Drains, apps.addresses[1:2]) }
	f.await("the new drain is known", rightDrain)

	event()
	visitors = append(visitors, f[0].logIn(10)...)
	f[1].wantLoggedIn(visitors[:40])
	f.await("the store is whole again", func(status report.Status) bool {
		return status.Pins.Store.Error == "" && !status.Pins.Store.Refilling && len(status.Pins.Store.Peers) == 2 && rightDrain(status)
	})
	visitors = append(visitors, f[1].logIn(10)...)
	late := s.caddy(site)
	fleet{late}.await("a new Caddy has the drain", rightDrain)
	eventually(t, "every user is stored", func() (stored bool) {
		pins := 0
		for _, m := range late.status().Members {
			pins += m.AllPins()
		}
		return pins >= len(visitors)
	})
	for _, p := range []*proxy{late, f[2], f[0]} {
		p.wantLoggedIn(visitors)
	}
	return f
}

const lostData = "pin store has lost data"

func TestARestartFromASnapshotIsNoticedAndRefilled(t *testing.T) {
	t.Parallel()
	s := newStore(t).start(quickSync)
	liveThrough(s, func() { s.do("SAVE") }, func() {
		s.Kill()
		s.start(quickSync)
	})[0].awaitLog(lostData, "")
}

func TestRealLaggingReplicaIsPromotedBehindTheSameAddress(t *testing.T) {
	needApps(t)
	t.Parallel()
	primary := newStore(t).start(quickSync)
	replica, door := primary.startReplica(), startRelay(t, rig.FreeAddress(), primary.Address, 0)
	liveThrough(primary.via(door), func() { replica.do("REPLICAOF", "NO", "ONE") }, func() {
		// The open connections stay with the server that is now a replica.
		door.target.Store(&replica.Address)
		primary.do(append([]string{"REPLICAOF"}, hostAndPort(replica.Address)...)...)
	})[0].awaitLog(lostData, "")
}

// The planned failover has Sentinels with the manual's user, and the other has some that know no users.
func TestRealSentinelFailovers(t *testing.T) {
	needApps(t)
	t.Parallel()
	for _, planned := range []bool{true, false} {
		t.Run(when(planned, "planned")+when(!planned, "killed"), func(t *testing.T) {
			t.Parallel()
			primary := newStore(t).start(quickSync)
			replica := primary.startReplica()
			var sentinels []*store
			var addresses []string
			for range 3 {
				sentinel := newStore(t)
				sentinel.Password, sentinel.Database = when(planned, "the-Sentinels-own"), 0
				sentinel.start("sentinel monitor main "+strings.Join(hostAndPort(primary.Address), " ")+" 2", "sentinel auth-pass main "+storePassword,
					"sentinel down-after-milliseconds main 2000", "sentinel failover-timeout main 4000")
				sentinels, addresses = append(sentinels, sentinel), append(addresses, sentinel.Address)
			}
			for _, sentinel := range sentinels {
				sentinel.awaitInfo("slaves=1,sentinels=3")
			}
			primary.link = "redis+sentinel://" + restrict(primary, replica) + rig.FreeAddress() + "," + strings.Join(addresses, ",") + "/main/2"
			if planned {
				primary.link += restrictSentinels(sentinels...)
			}
			liveThrough(primary, nil, func() {
				if !planned {
					primary.Kill()
					return
				}
				eventually(t, "the failover begins", func() bool { return sentinels[0].Do("SENTINEL", "FAILOVER", "main").Error() == nil })
				sentinels[0].awaitInfo("address=" + replica.Address)
			})
			for _, s := range append(sentinels, replica) {
				if refused := s.do("ACL", "LOG"); planned && refused != "[]" {
					t.Errorf("the manual's users lack a permission: %s", refused)
				}
			}
			replica.awaitInfo("role:master")
			if len(replica.keys("*:pin:*")) < 60 {
				t.Errorf("the new primary has %d pins", len(replica.keys("*:pin:*")))
			}
		})
	}
}

// startCluster starts three primaries with a replica each, and returns first the one that has the ring's slot.
func startCluster(t *testing.T) (nodes []*store, slot string) {
	var addresses []string
	for range 6 {
		node := newStore(t)
		node.Database = 0
		node.start(quickSync, "cluster-enabled yes", "cluster-node-timeout 3000", "cluster-port "+hostAndPort(rig.FreeAddress())[1])
		nodes, addresses = append(nodes, node), append(addresses, node.Address)
	}
	nodes[0].cli(slices.Concat([]string{"create"}, addresses, []string{"--cluster-replicas", "1"})...)
	for _, node := range nodes {
		eventually(t, "the cluster is up", func() bool {
			return strings.Contains(node.do("CLUSTER", "INFO"), "state:ok") && strings.Count(node.do("CLUSTER", "NODES"), "slave") == 3 && !strings.Contains(node.do("INFO"), "link_status:down")
		})
	}
	owner := slices.IndexFunc(nodes, func(node *store) bool { return node.Do("EXISTS", "{sessions}").Error() == nil })
	nodes[0], nodes[owner] = nodes[owner], nodes[0]
	nodes[0].link = "redis+cluster://" + restrict(nodes...) + strings.Join(addresses, ",")
	return nodes, nodes[0].do("CLUSTER", "KEYSLOT", "sessions")
}

func TestRealClusterFailoverAndAMovingSlot(t *testing.T) {
	needApps(t)
	t.Parallel()
	t.Run("failover", func(t *testing.T) {
		t.Parallel()
		nodes, _ := startCluster(t)
		liveThrough(nodes[0], nil, nodes[0].Kill)

		nodes[1].link = ""
		other := slices.IndexFunc(nodes[1:], func(node *store) bool { return node.Do("EXISTS", "{sessions}").Error() != nil })
		nodes[1+other].caddy(ringOf(startPool(t, 1).addresses, "pin 1h", "")).awaitStoreFault("redis+cluster://")
	})
	t.Run("slot", func(t *testing.T) {
		t.Parallel()
		nodes, slot := startCluster(t)
		from, to := nodes[0], nodes[1+slices.IndexFunc(nodes[1:], func(node *store) bool { return strings.Contains(node.do("INFO"), "role:master") })]
		liveThrough(from, nil, func() {
			to.do("CLUSTER", "SETSLOT", slot, "IMPORTING", from.do("CLUSTER", "MYID"))
			from.do("CLUSTER", "SETSLOT", slot, "MIGRATING", to.do("CLUSTER", "MYID"))
			// The keys go a few at a time, and none may be written at both ends meanwhile.
			for keys := []string{""}; len(keys) > 0; time.Sleep(100 * time.Millisecond) {
				if keys, _ = from.Do("CLUSTER", "GETKEYSINSLOT", slot, "8").AsStrSlice(); len(keys) > 0 {
					from.do(slices.Concat([]string{"MIGRATE"}, hostAndPort(to.Address), []string{"", "0", "5000", "AUTH", storePassword, "KEYS"}, keys)...)
				}
			}
			for _, node := range []*store{to, from} {
				node.do("CLUSTER", "SETSLOT", slot, "NODE", to.do("CLUSTER", "MYID"))
			}
		})
	})
}

func TestADrainWaitsUntilAnEmptyStoreIsRefilled(t *testing.T) {
	t.Parallel()
	a, s := startPool(t, 2).addresses, newStore(t).start()
	f := startFleet(s, ringOf(a, "pin 1h", ""))
	pins := f[0].place(100).counts()[a[0]]
	f[1].ring("drain", a[0])
	// The Caddy that has the pins is the last to notice.
	f[0].Signal(syscall.SIGSTOP)
	time.AfterFunc(time.Second, func() { f[0].Signal(syscall.SIGCONT) })
	s.Kill()
	s.start()
	eventually(t, "the pins count again", func() bool {
		state := decode[report.Drain](t, f[1].ask(http.MethodGet, "/consistent_ring/drain?upstream="+a[0], "", "").Body)
		if state.Done() {
			t.Fatalf("%+v", state)
		}
		return state.Pins == pins && state.Unconfirmed == ""
	})
}

func TestADistantStoreCostsNobodyARequest(t *testing.T) {
	t.Parallel()
	s := newStore(t).start()
	f := startFleet(s.via(startRelay(t, rig.FreeAddress(), s.Address, 35*time.Millisecond)), sessionRing("cookie connect.sid", startSessionApps(t, 3).addresses, "", ""))
	door := startFront(t, f).entrance(t)
	atOnce(4, func(int) {
		for range 5 {
			if statuses := door.visit(door.logIn(1), "/me"); statuses[http.StatusOK] != 1 {
				t.Errorf("the statuses are %v", statuses)
			}
		}
	})
}

func TestAFullStoreStillAnswersAndTakesLogins(t *testing.T) {
	t.Parallel()
	s := newStore(t).start("maxmemory 2mb")
	f := startFleet(s, sessionRing("cookie connect.sid", startPool(t, 3).addresses, "", ""))
	logIn := func(from int) (homes placement) {
		for i := from; i < from+50; i++ {
			homes = append(homes, f[0].where("/", "X-Answer", "Set-Cookie: connect.sid="+keyName(i)))
		}
		return homes
	}
	homes := logIn(0)
	for i := 0; i < 20_000 && (i%200 > 0 || !f[0].status().Pins.Store.Full); i++ {
		f[0].where("/", "Cookie", fmt.Sprint("connect.sid=made-up-", i))
	}
	f[0].awaitWarning("the pin store is full", "maxmemory")
	for i, home := range append(homes, logIn(50)...) {
		served := f[1].where("/", "Cookie", "connect.sid="+keyName(i))
		state := f[1].status().Pins.Store
		if served != home || state.Error != "" && !strings.Contains(state.Error, silentStore) {
			t.Fatalf("user %d went from %s to %s, with %+v", i, home, served, state)
		}
	}
}

func TestAStoreThatEvictsIsWarnedOfAndCounted(t *testing.T) {
	t.Parallel()
	s := newStore(t).start("maxmemory 3mb", "maxmemory-policy volatile-lru")
	s.link = "redis://" + restrict(s) + s.Address
	p := s.caddy(ringOf(startPool(t, 1).addresses, "pin 1h", ""))
	p.awaitWarning("the pin store evicts pins", "noeviction")
	for i := range 50 {
		s.do("SET", keyName(i), strings.Repeat("x", 100_000), "EX", "3600")
	}
	eventually(t, "the evictions are counted", func() bool { return p.status().Pins.Store.Evicted > 0 })
	wantIn(t, p.metrics(), `store_evicted_keys_total{ring="sessions",store="redis"}`)
}

func TestALoweredIdleTimeEndsADrain(t *testing.T) {
	t.Parallel()
	a := startPool(t, 2).addresses
	f := startFleet(newStore(t).start(), ringOf(a, "pin 24h", ""))
	f.agreed(50)
	for _, p := range f {
		p.reload(shared(ringOf(a, "pin 2s", "")))
	}
	f[0].ring("drain", a[0], "--wait", "--timeout", "30s")
}

func TestPinsStayInAFleetIfNoMemberAnswers(t *testing.T) {
	t.Parallel()
	f := startFleet(newStore(t).start(), sessionRing("cookie connect.sid", startSessionApps(t, 3).addresses, "", ""))
	visitors := f[0].logIn(30)
	for _, p := range f {
		p.entrance().want(http.StatusBadGateway, visitors, "/abort")
	}
	for _, p := range f {
		p.wantLoggedIn(visitors)
	}
}

// writeCertificate makes one that is its own authority, for loopback.
func writeCertificate(t *testing.T) (certificate, key string) {
	private, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	must(t, err)
	template := &x509.Certificate{SerialNumber: big.NewInt(1), NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}, IsCA: true, BasicConstraintsValid: true}
	template.Subject.CommonName = "test"
	signed, err := x509.CreateCertificate(rand.Reader, template, template, private.Public(), private)
	must(t, err)
	raw, err := x509.MarshalPKCS8PrivateKey(private)
	must(t, err)
	certificate, key = filepath.Join(t.TempDir(), "certificate.pem"), filepath.Join(t.TempDir(), "key.pem")
	must(t, os.WriteFile(certificate, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: signed}), 0o600))
	must(t, os.WriteFile(key, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: raw}), 0o600))
	return certificate, key
}

func TestEveryWayToReachAStoreWorksOrSaysWhyNot(t *testing.T) {
	t.Parallel()
	certificate, key := writeCertificate(t)
	folder, err := os.MkdirTemp("", "socket")
	must(t, err)
	t.Cleanup(func() { must(t, os.RemoveAll(folder)) })
	secure, socket := rig.FreeAddress(), filepath.Join(folder, "redis")
	s := newStore(t).start("tls-port "+hostAndPort(secure)[1], "tls-cert-file "+certificate, "tls-key-file "+key, "tls-ca-cert-file "+certificate, "unixsocket "+socket)
	sentinel := newStore(t)
	sentinel.Database = 0
	sentinel.start("sentinel monitor main 127.0.0.1 " + hostAndPort(s.Address)[1] + " 1")
	silent, err := net.Listen("tcp", rig.FreeAddress())
	must(t, err)
	t.Cleanup(func() { must(t, silent.Close()) })
	user, password, authority := restrict(s), ":"+url.QueryEscape(storePassword)+"@", "tls_ca "+certificate
	s.do("ACL", "SETUSER", "narrow", "on", ">PASSWORD", "~*", "+@all", "-hset")
	cases := map[string]string{
		"unix://" + user + socket: "",
		"valkeys://" + user + secure + "/1 {\n" + authority + "\ntls_client " + certificate + " " + key + "\n}": "",
		"rediss://" + user + secure:                                  "tls_ca",
		"rediss://" + user + silent.Addr().String():                  "check that the server runs",
		"redis://narrow:PASSWORD@" + s.Address:                       "(in HSET)",
		"redis+cluster://" + password + s.Address + "," + s.Address:  "no Cluster",
		"redis+sentinel://" + password + s.Address + "/main":         "no Sentinel",
		"redis+sentinel://" + password + sentinel.Address + "/other": "no primary of that name",
		"redis://" + password + sentinel.Address:                     "redis+sentinel://",
	}
	sentinel.do("SENTINEL", "SET", "main", "auth-pass", storePassword)
	behindSentinel := "redis+sentinel://" + user + sentinel.Address + "/main"
	cases[behindSentinel] = "sentinel_password="
	cases[behindSentinel+restrictSentinels(sentinel)] = ""
	cases[behindSentinel+"?sentinel_password="+storePassword] = ""
	if six, err := net.Listen("tcp", "[::1]:0"); err == nil {
		must(t, six.Close())
		cases["redis://"+user+startRelay(t, "[::1]:0", s.Address, 0).address] = ""
	}
	a := startPool(t, 1).addresses
	for link, fault := range cases {
		p := s.caddy(ringOf(a, "pin {\nhold off\nstore redis "+link+"\n}", ""))
		p.place(1)
		// On a busy machine, the first attempt may run out of time before it meets the fault.
		eventually(t, fmt.Sprintf("%s has the pin, or fails with %q", link, fault), func() bool {
			status := p.status()
			if fault != "" {
				return strings.Contains(status.Pins.Store.Error, fault)
			}
			return status.Pins.Store.Error == "" && status.Members[0].FleetPins != nil && *status.Members[0].FleetPins > 0
		})
		p.Stop()
	}
}
