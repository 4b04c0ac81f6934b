package integration

import (
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

// resolver is a DNS server whose answers come in a new order each time. An
// SRV target is b<port>.test, and any name without records has the address 127.0.0.1.
type resolver struct {
	address string

	mu      sync.Mutex
	records map[string][]string
	random  *rand.Rand
	// While down is set SRV queries fail, and while stalled is, all queries wait.
	down, stalled atomic.Bool
	waiting       atomic.Int32
	srvQueries    atomic.Int32
}

func startResolver(t *testing.T) *resolver {
	t.Helper()
	r := &resolver{address: rig.FreeAddress(), records: map[string][]string{}, random: rand.New(rand.NewPCG(1, 2))}
	stop, err := rig.ServeDNS(r.address, r)
	must(t, err)
	t.Cleanup(func() { must(t, stop()) })
	return r
}

// set makes a name stand for backends, in both A and SRV answers.
func (r *resolver) set(name string, addresses ...string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.records[name+"."] = slices.Clone(addresses)
}

func (r *resolver) ServeDNS(w dns.ResponseWriter, query *dns.Msg) {
	question, reply := query.Question[0], new(dns.Msg).SetReply(query)
	reply.Authoritative, reply.RecursionAvailable = true, true
	header := dns.RR_Header{Name: question.Name, Rrtype: question.Qtype, Class: dns.ClassINET}
	r.waiting.Add(1)
	for r.stalled.Load() {
		time.Sleep(time.Millisecond)
	}
	r.waiting.Add(-1)
	if question.Qtype == dns.TypeSRV {
		r.srvQueries.Add(1)
	}
	if r.down.Load() && question.Qtype == dns.TypeSRV {
		_ = w.WriteMsg(reply.SetRcode(query, dns.RcodeServerFailure))
		return
	}
	r.mu.Lock()
	addresses, known := r.records[strings.ToLower(question.Name)]
	if !known && question.Qtype == dns.TypeA {
		addresses = []string{"127.0.0.1:0"}
	}
	for _, i := range r.random.Perm(len(addresses)) {
		host, port, _ := net.SplitHostPort(addresses[i])
		number, _ := strconv.ParseUint(port, 10, 16)
		switch question.Qtype {
		case dns.TypeA:
			reply.Answer = append(reply.Answer, &dns.A{Hdr: header, A: net.ParseIP(host)})
		case dns.TypeSRV:
			reply.Answer = append(reply.Answer, &dns.SRV{Hdr: header, Weight: 1, Port: uint16(number), Target: "b" + port + ".test."})
		}
	}
	r.mu.Unlock()
	if _, isUDP := w.RemoteAddr().(*net.UDPAddr); isUDP {
		reply.Truncate(1200)
	}
	_ = w.WriteMsg(reply)
}

// target is the dial address that an SRV answer gives a backend.
func target(address string) string {
	_, port, _ := net.SplitHostPort(address)
	return "b" + port + ".test.:" + port
}

func (r *resolver) srv(name string) string {
	return fmt.Sprintf("srv %s {\nrefresh 50ms\nresolvers %s\n}\n", name, r.address)
}

// ringOf is like the function of that name, for a dynamic source.
func (r *resolver) ringOf(source, options, extra string) string {
	return ringOf(nil, options, fmt.Sprintf("dynamic %s\ntransport http {\nresolvers %s\n}\n%s", source, r.address, extra))
}

// awaitMembers waits until the pool is just so.
func (p *proxy) awaitMembers(addresses ...string) {
	p.t.Helper()
	eventually(p.t, "the pool has the new members", func() bool {
		status := p.status()
		return len(status.Members) == len(addresses) && !slices.ContainsFunc(addresses, func(a string) bool { return memberOf(status, target(a)).Upstream == "" })
	})
}

// dynamic makes the proxy of a site that lists some upstreams find them under app.test.
func (r *resolver) dynamic(site string, listed []string) string {
	return strings.Replace(site, "reverse_proxy "+strings.Join(listed, " ")+" {",
		fmt.Sprintf("reverse_proxy {\ndynamic %s\ntransport http {\nresolvers %s\n}", r.srv("app.test"), r.address), 1)
}
