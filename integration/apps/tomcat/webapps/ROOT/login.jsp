<%-- A login in Tomcat's own sessions. A user who is not logged in gets 401. Link-Suffix is what Tomcat adds to links. --%><%
if (request.getServletPath().equals("/login")) {
    request.changeSessionId();
    session.setAttribute("user", true);
} else if (!request.getServletPath().equals("/") && session.getAttribute("user") == null) {
    response.setStatus(401);
}
response.setHeader("Link-Suffix", response.encodeURL("/page").substring("/page".length()));
out.print("127.0.0.1:" + request.getLocalPort());
out.close();
%>
