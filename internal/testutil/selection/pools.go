package selection

import (
	"net"
	"net/http"
	"net/netip"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"github.com/miekg/dns"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

// poolJSON returns the member of a proxy's JSON that gives it some upstreams. stop ends the DNS server of a dynamic pool.
func (c Case) poolJSON(dials []string) (member string, stop func(), err error) {
	switch {
	case !c.Dynamic:
		return `"upstreams": [{"dial": "` + strings.Join(dials, `"}, {"dial": "`) + `"}]`, func() {}, nil
	case c.Shuffled:
		return `"dynamic_upstreams": {"source": "unasked"}`, func() {}, nil
	}
	address := rig.FreeAddress()
	stopDNS, err := rig.ServeDNS(address, addressRecords(dials))
	member = `"dynamic_upstreams": {"source": "a", "name": "app.test.", "port": "8080", "versions": {"ipv4": true}, ` +
		`"resolver": {"addresses": ["tcp/` + address + `"]}}`
	return member, func() { _ = stopDNS() }, err
}

// addressRecords answers any question with the IP addresses of its dial addresses.
type addressRecords []string

func (dials addressRecords) ServeDNS(w dns.ResponseWriter, query *dns.Msg) {
	reply := new(dns.Msg).SetReply(query)
	reply.Authoritative = true
	header := dns.RR_Header{Name: query.Question[0].Name, Rrtype: dns.TypeA, Class: dns.ClassINET}
	for _, dial := range dials {
		reply.Answer = append(reply.Answer, &dns.A{Hdr: header, A: net.IP(netip.MustParseAddrPort(dial).Addr().AsSlice())})
	}
	_ = w.WriteMsg(reply)
}

// unaskedSource stands for a plugin's source. A subject hands the pool to the policy itself, as the proxy would.
type unaskedSource struct{}

func init() { caddy.RegisterModule(unaskedSource{}) }

func (unaskedSource) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.reverse_proxy.upstreams.unasked", New: func() caddy.Module { return new(unaskedSource) }}
}

func (unaskedSource) GetUpstreams(*http.Request) ([]*reverseproxy.Upstream, error) { return nil, nil }
