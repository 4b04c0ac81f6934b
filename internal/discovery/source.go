// Package discovery resolves the DNS names of a dynamic pool, and remembers their answers.
package discovery

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
)

// Source is one "dynamic a" or "dynamic srv" of a config.
type Source struct {
	// Name is how options and commands write it: with its port, or alone for SRV.
	Name string
	// Key is Name in its canonical form. It stands for all the source's addresses.
	Key string
	// ID is equal for sources with the same options.
	ID    string
	IsSRV bool
	// Host and Port may have placeholders. SRV has no Port.
	Host, Port string
	// Network is "ip", "ip4" or "ip6". For SRV it is the network of the dial addresses, or "".
	Network  string
	Resolver *net.Resolver
	// Servers is empty for the machine's resolver. OverTCP is nil unless Resolver asks its servers over UDP alone.
	Servers string
	OverTCP *net.Resolver
	// Grace is grace_period, or 0.
	Refresh, Grace time.Duration
}

// Expander fills in the placeholders of a text.
type Expander func(string) string

var errNoAddress = &net.DNSError{Err: "the answer is empty", IsNotFound: true}

const (
	// An answer over UDP with this many records may be only a part of the pool. Consul gives three, and does not say that it has more.
	fewestTruncated = 3
	// tcpAttempt is how long a server gets for the same answer over TCP, which not every server has.
	tcpAttempt = 1500 * time.Millisecond
)

// resolve returns dial addresses, spelled as Caddy's own sources spell them, since the spelling is what is hashed.
func (n *Name) resolve(ctx context.Context) (dials []string, err error) {
	s := &n.Source
	dials, err = s.ask(ctx, s.Resolver, n.expand)
	if failure, is := errors.AsType[*net.DNSError](err); is && s.Servers != "" {
		// Go names the machine's server, whichever it has asked.
		named := *failure
		named.Server = s.Servers
		return nil, &named
	}
	if s.OverTCP == nil || len(dials) < fewestTruncated {
		return dials, err
	}
	limit := tcpAttempt
	if n.hasTCP {
		// A server that is only slow is worth the wait, since a part of the pool would move the users of the rest.
		limit = maxLookup
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	whole, err := s.ask(ctx, s.OverTCP, n.expand)
	n.hasTCP = err == nil
	if n.hasTCP {
		return whole, nil
	}
	return dials, nil
}

func (s *Source) ask(ctx context.Context, resolver *net.Resolver, expand Expander) (dials []string, err error) {
	if s.IsSRV {
		dials, err = s.resolveSRV(ctx, resolver, expand(s.Host))
	} else {
		dials, err = s.resolveIPs(ctx, resolver, expand(s.Host), expand(s.Port))
	}
	switch {
	case len(dials) > 0:
		// An SRV answer with some malformed records comes with an error, and the others count.
		return dials, nil
	case err == nil:
		return nil, errNoAddress
	}
	return nil, err
}

func (s *Source) resolveIPs(ctx context.Context, resolver *net.Resolver, host, port string) (dials []string, err error) {
	ips, err := resolver.LookupIP(ctx, s.Network, host)
	for _, ip := range ips {
		dials = append(dials, net.JoinHostPort(ip.String(), port))
	}
	return dials, err
}

func (s *Source) resolveSRV(ctx context.Context, resolver *net.Resolver, name string) (dials []string, err error) {
	_, records, err := resolver.LookupSRV(ctx, "", "", name)
	for _, record := range records {
		dial := net.JoinHostPort(record.Target, strconv.Itoa(int(record.Port)))
		if s.Network != "" {
			dial = s.Network + "/" + dial
		}
		dials = append(dials, dial)
	}
	return dials, err
}

// CanGive reports whether a canonical address is the source's own name, or could be in one of its answers.
func (s *Source) CanGive(address string) bool {
	if address == s.Key {
		return true
	}
	host, port, err := net.SplitHostPort(address[strings.LastIndexByte(address, '/')+1:])
	switch {
	case err != nil:
		return false
	case s.IsSRV:
		// An SRV record leads to some other name than its own.
		return placement.Canonical(host) != s.Key
	}
	return IsIP(address) && (port == s.Port || strings.Contains(s.Port, "{"))
}

// IsIP reports whether a dial address has an IP address for its host. Only those can pass from one program to another.
func IsIP(dial string) bool {
	_, err := netip.ParseAddrPort(dial)
	return err == nil
}

// isNotFound reports whether DNS has said that a name has no address.
func isNotFound(err error) bool {
	failure, is := errors.AsType[*net.DNSError](err)
	return is && failure.IsNotFound
}

// isUnanswered reports whether no DNS server has answered at all. A server that has failed does not count:
// Docker's says so for a stopped service, if it cannot pass the question on.
func isUnanswered(err error) bool {
	if err == nil {
		return false
	}
	failure, is := errors.AsType[*net.DNSError](err)
	// Go exports no error for a server's failure.
	return !is || !failure.IsNotFound && failure.Err != "server misbehaving"
}
