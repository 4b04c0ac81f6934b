<Server port="-1">
  <Service name="Catalina">
    <Connector address="127.0.0.1" port="${port}" keepAliveTimeout="300000"/>
    <Engine name="Catalina" defaultHost="localhost">
      <Host name="localhost" appBase="webapps"/>
    </Engine>
  </Service>
</Server>
