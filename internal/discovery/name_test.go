package discovery

import (
	"context"
	"errors"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/bubble"
)

// resolverWith returns one in memory, which answers with some addresses after a delay.
func resolverWith(addresses int, delay func() time.Duration) *net.Resolver {
	serve := func(conn *dns.Conn) {
		defer func() { _ = conn.Close() }()
		query, err := conn.ReadMsg()
		if err != nil {
			return
		}
		reply := new(dns.Msg).SetReply(query)
		for i := range addresses {
			header := dns.RR_Header{Name: query.Question[0].Name, Rrtype: dns.TypeA, Class: dns.ClassINET}
			reply.Answer = append(reply.Answer, &dns.A{Hdr: header, A: net.IPv4(10, 0, 0, byte(1+i))})
		}
		time.Sleep(delay())
		_ = conn.WriteMsg(reply)
	}
	return &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		near, far := net.Pipe()
		go serve(&dns.Conn{Conn: far})
		return near, nil
	}}
}

func TestOneSlowAnswerOverTCPDoesNotShrinkThePool(t *testing.T) {
	atOnce := func() time.Duration { return 0 }
	// Go's resolver keeps state for the whole process, which no bubble may own.
	_, _ = resolverWith(1, atOnce).LookupIP(t.Context(), "ip4", "app.test.")
	bubble.Test(t, func(t *testing.T) {
		var delay atomic.Int64
		source := Source{Host: "app.test.", Port: "80", Network: "ip4", Resolver: resolverWith(3, atOnce)}
		source.OverTCP = resolverWith(10, func() time.Duration { return time.Duration(delay.Load()) })
		name := NewName(source, func(text string) string { return text }, func(*Name, *Answer) {})
		for _, slowness := range []time.Duration{0, tcpAttempt + 100*time.Millisecond} {
			delay.Store(int64(slowness))
			name.LookUpSince(time.Now())
			time.Sleep(maxLookup)
			if got := len(name.Answer().Dials); got != 10 {
				t.Errorf("with an answer over TCP after %v, the name has %d addresses, want 10", slowness, got)
			}
		}
	})
}

func TestAFailureRenewsTheGracePeriodUnlessTheNameWasDenied(t *testing.T) {
	name := &Name{Source: Source{Refresh: time.Second, Grace: time.Second}}
	start, failure := time.Now(), errors.New("no answer")
	listed := name.answerAfter(new(Answer), start, []string{"10.0.0.1:80"}, nil)
	failed := name.answerAfter(listed, start.Add(time.Second), nil, failure)
	// Caddy may have been paused, or the look-up before may have been slow.
	later := start.Add(time.Minute)
	if name.answerAfter(failed, later, nil, failure).HasLapsed(later) {
		t.Error("the answer has lapsed, though DNS has only failed")
	}
	denied := name.answerAfter(listed, start.Add(time.Second), nil, errNoAddress)
	if !name.answerAfter(denied, later, nil, failure).HasLapsed(later) {
		t.Error("a failure has brought back an answer that DNS had denied")
	}
}
