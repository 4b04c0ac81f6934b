package rig

import (
	"errors"
	"net"

	"github.com/miekg/dns"
)

// ServeDNS answers over UDP and TCP until stop is called.
func ServeDNS(address string, handler dns.Handler) (stop func() error, err error) {
	packets, err := net.ListenPacket("udp", address)
	if err != nil {
		return nil, err
	}
	streams, err := net.Listen("tcp", address)
	if err != nil {
		return nil, errors.Join(err, packets.Close())
	}
	servers := [...]*dns.Server{{PacketConn: packets}, {Listener: streams}}
	for _, server := range servers {
		started := make(chan struct{})
		server.Handler, server.NotifyStartedFunc = handler, func() { close(started) }
		go func() { _ = server.ActivateAndServe() }()
		<-started
	}
	return func() error { return errors.Join(servers[0].Shutdown(), servers[1].Shutdown()) }, nil
}
